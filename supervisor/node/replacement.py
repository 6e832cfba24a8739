"""Imports a replacement's code while the old code still trains, and checks that it fits the run.

New code may change the model, the loop and most settings. It may not change which samples the steps
have, since the run's past and its slots depend on that. The workers keep their old code unless the
request has `--data`.
"""

import attrs

from tenure.actors.template.code import Code
from tenure.actors.worker.protocol import WORKER
from tenure.data.lengths import NO_DATA, Lengths
from tenure.job import wording
from tenure.job.declaration import Policy, whole
from tenure.job.errors import JobError, Refusal, Refused
from tenure.job.schedule import TRAINING
from tenure.job.summary import JobSummary
from tenure.supervisor.launch import parse_job, parse_policy
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.edits import code_changes, file_changes, present_options
from tenure.supervisor.node.pipeline import ask_for_lengths
from tenure.supervisor.node.protocol import ImportGeneration
from tenure.supervisor.plan import Plan, check_slots, make_plan, override, sample_difference
from tenure.supervisor.policy.events import ReplaceRequest
from tenure.supervisor.policy.generation import Generation, ImportedJob
from tenure.supervisor.records.arguments import differences, with_settings
from tenure.supervisor.records.masking import unmasked


async def import_replacement(
    context: Context, old: Generation, order: ImportGeneration, asked: ReplaceRequest, slots: int
) -> Generation:
    """Returns the new generation, or raises `JobError` and leaves the run none the worse."""
    templates = context.templates
    code, doubts = _with_set_arguments(_code_asked_for(old.job.code, asked), old.job.code, asked)
    job = await templates.load(code, order.number, is_alone=order.is_alone)
    summary = _merged_settings(old, job.description.summary, asked)
    lengths = await _lengths_for(context, old.plan, job, asked, is_alone=order.is_alone)
    plan = make_plan(summary, lengths, job.description.gpus, old.plan.nodes, old.plan.node)
    if difference := sample_difference(old.plan.facts(), plan.facts()):
        raise JobError(f"{difference}, which would change the run's samples")
    if not (asked.data or summary.is_script):
        check_slots(plan, slots)
    if asked.microbatch is None and summary.microbatch == old.plan.summary.microbatch:
        plan = attrs.evolve(plan, microbatch=old.plan.microbatch)  # It may have been halved.
    context.gpus.take_for_new_code(job.code, summary.ranks, job.description.gpus)
    # Whatever is imported and forked now does not add to the pause of the takeover.
    await templates.preload(job, templates.preloaded(old.job))
    if plan.summary.policy.standby is None:
        for rank in plan.own_ranks:
            templates.fork_ahead(job, f"consumer-{rank}", echo=rank == 0)
    edits = code_changes(old.job.code, job.code) + file_changes(old.job.code, old.job.files)
    is_regrouped = summary.group_size != old.plan.summary.group_size
    return Generation(
        id=order.generation,
        number=order.number,
        plan=plan,
        job=job,
        data_job=job if asked.data or summary.is_script else old.data_job,
        changes=(*edits, *doubts, *_setting_changes(old.plan, plan, asked)),
        evaluates_alike=not (edits or asked.data or is_regrouped),
    )


async def measure_data(context: Context, job: ImportedJob, *, is_alone: bool = True) -> Lengths:
    """Builds the job's datasets in a worker of their own, and returns their lengths."""
    if job.code.script:
        return NO_DATA
    child = await context.templates.fork(
        job, "surveyor", WORKER, lambda message: None, job.code, is_alone
    )
    try:
        found = await ask_for_lengths(context, child)
    finally:
        await child.stop(0)
    if isinstance(found, Refusal):
        raise Refused(found)
    return found


def _code_asked_for(old: Code, asked: ReplaceRequest) -> Code:
    """Returns the file and the arguments to import. It has no sources, so they are read anew."""
    if old.script and asked.microbatch:
        raise JobError("a script loads its own batches, so leave out --microbatch")
    args = old.args if asked.args is None else unmasked(list(map(str, asked.args)), [old.args])
    code = parse_job(asked.job or f"{old.path}:{old.name}", args)
    script = old.script
    if script and code.path != old.path:
        script = script.of_another_file()
    if script and asked.ranks and script.launcher == "python":
        script = attrs.evolve(script, launcher="torchrun")
    return attrs.evolve(code, aliases=old.aliases, script=script, files=old.files.for_new_code())


def _with_set_arguments(code: Code, old: Code, asked: ReplaceRequest) -> tuple[Code, list[str]]:
    """Applies `--set`. Also returns a remark on each change that may well do nothing."""
    if not asked.set:
        return code, []
    options = present_options(old, code.path)
    args = unmasked(with_settings(code.args, asked.set, options), [code.args])
    changed = differences([code.args, args])
    doubts = [
        f"{wording.program()}'s source does not mention {name}, so it may ignore that"
        for name, (was, _) in changed.items()
        if was is None and options.may_ignore(name)
    ]
    if any(name.endswith("seed") for name in changed):
        doubts.append("the run goes on from its saved state, so a seed may have no effect")
    return attrs.evolve(code, args=args), doubts


def _merged_settings(old: Generation, declared: JobSummary, asked: ReplaceRequest) -> JobSummary:
    """Returns what the new file declares, with the run's earlier flags and the request's applied.

    An earlier flag still holds, unless the request or an edit of the file names a new value.
    """
    was_declared, was = old.job.description.summary, old.plan.summary
    values = {
        name: getattr(was, name)
        for name in ("ranks", "microbatch", "workers", "slots")
        if getattr(declared, name) == getattr(was_declared, name)
    }
    values["policy"] = {
        name: getattr(was.policy, name)
        for name in attrs.fields_dict(Policy)
        if getattr(declared.policy, name) == getattr(was_declared.policy, name)
    } | parse_policy(asked.policy)
    if (declared.steps, declared.epochs) == (was_declared.steps, was_declared.epochs):
        values |= {"steps": was.steps, "epochs": was.epochs}
    for name in ("ranks", "microbatch"):
        if getattr(asked, name) is not None:
            values[name] = whole(name, getattr(asked, name))
    return override(declared, values)


async def _lengths_for(
    context: Context, old: Plan, job: ImportedJob, asked: ReplaceRequest, *, is_alone: bool
) -> Lengths:
    """Returns the lengths of the data under the new code, building that data only if it must."""
    if asked.data or job.code.script:
        return await measure_data(context, job, is_alone=is_alone)
    declared, lengths = job.description.summary, old.lengths
    _check_that_the_workers_fit(old, declared)
    sets = {name: lengths.sets[name] for name in declared.sets}  # The workers keep their own.
    if declared.has_sampler or declared.has_batch_sampler or lengths.order:
        # Only building the data shows whether the order has changed.
        found = await measure_data(context, job, is_alone=is_alone)
        lanes = {name: n for name, n in lengths.lanes.items() if name in declared.sets}
        lanes |= {name: n for name, n in found.lanes.items() if name == TRAINING}
        return attrs.evolve(found, sets=sets, lanes=lanes)
    dataset = lengths.dataset if declared.length is None else declared.length
    return attrs.evolve(lengths, dataset=dataset, sets=sets)


def _check_that_the_workers_fit(old: Plan, declared: JobSummary) -> None:
    """Refuses the changes that would need workers with the new code."""
    if not set(declared.sets) <= set(old.lengths.sets):
        raise JobError("the workers do not have the new evaluation sets; add --data")
    if declared.augmentations != old.summary.augmentations:
        raise JobError("the workers draw the augmentation, so a change of it needs --data")
    slots_depend_on_it = old.schedule.epoch_length_unknown or bool(old.lengths.lanes)
    if slots_depend_on_it and declared.sets and declared.group_size != old.summary.group_size:
        raise JobError("with this data, a change of the evaluation's batch_size needs --data")


def _setting_changes(old: Plan, new: Plan, asked: ReplaceRequest) -> list[str]:
    """Lists for the user the settings that differ, and those that cannot take effect yet."""

    def settings(plan: Plan) -> dict[str, object]:
        return {
            "ranks": plan.ranks,
            "model_parallel": plan.summary.model_parallel,
            "microbatch": plan.microbatch,
            "steps": plan.schedule.total_steps,
            "epochs": plan.schedule.epochs,
            "steps between evaluations": plan.schedule.evaluate_every,
            **attrs.asdict(plan.summary.policy),
        }

    was, now = settings(old), settings(new)
    changes = [f"{name}: {was[name]} → {now[name]}" for name in was if was[name] != now[name]]
    if asked.data:
        return [*changes, "new workers"]
    for name, before, after in (
        ("slots", old.summary.slots, new.summary.slots),
        ("on_bad_sample", was["on_bad_sample"], now["on_bad_sample"]),
    ):
        if before != after:
            changes.append(f"the new {name} takes effect only with --data")
    return changes
