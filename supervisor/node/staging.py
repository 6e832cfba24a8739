"""Getting new code ready while the old still trains, and deciding whether it may take over."""

import os
from pathlib import Path

import attrs

from tenure.actors.template.code import Code
from tenure.actors.template.script import Libraries
from tenure.actors.worker.protocol import WORKER
from tenure.data.lengths import Lengths
from tenure.job.declaration import Policy, whole
from tenure.job.errors import JobError, Refusal, Refused
from tenure.job.schedule import TRAINING
from tenure.job.summary import JobSummary
from tenure.loop.protocol import RowKey
from tenure.supervisor.launch import NO_MICROBATCH, parse_job, parse_policy
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.generations import Generation
from tenure.supervisor.node.pipeline import survey
from tenure.supervisor.node.protocol import Stage
from tenure.supervisor.plan import Plan, check_slots, make_plan, override, sample_difference
from tenure.supervisor.policy.events import ReplaceRequest
from tenure.supervisor.records.masking import masked, unmasked


@attrs.frozen
class Deployment:
    """The code and the plan that consumers run under, and the code that workers do."""

    generation: Generation
    plan: Plan
    data_generation: Generation


@attrs.define(eq=False)
class Candidate:
    """Code that this host has imported, and that an attempt may be asked to run."""

    tag: str
    deployment: Deployment
    changes: tuple[str, ...] = ()
    rows: dict[RowKey, bytes] | None = attrs.Factory(dict)
    """Its finished evaluation rows. None if it is to take over those of the code before it."""
    is_past: bool = False
    """It has been brought back for a replay, and so is not on trial."""


async def prepare(
    context: Context, old: Deployment, order: Stage, wish: ReplaceRequest, slots: int
) -> Candidate:
    """Raises `JobError` if the new code cannot take over. The run is then none the worse."""
    was = old.generation.code
    args = was.args if wish.args is None else unmasked(list(map(str, wish.args)), [was.args])
    code = parse_job(wish.job or f"{was.path}:{was.name}", args)
    script = was.script and attrs.evolve(was.script, libraries=Libraries())
    if script and wish.microbatch:
        raise JobError(NO_MICROBATCH)
    code = attrs.evolve(code, aliases=was.aliases, script=script)
    generation = await context.templates.load(code, order.number)
    outline = _merge(old, generation.description.outline, wish)
    lengths = await _lengths(context, old, generation, wish)
    plan = make_plan(outline, lengths, generation.description.gpus, old.plan.nodes, old.plan.node)
    if difference := sample_difference(old.plan.facts(), plan.facts()):
        raise JobError(f"{difference}, which would change the run's samples")
    if not wish.data:
        check_slots(plan, slots)
    if wish.microbatch is None and outline.microbatch == old.plan.outline.microbatch:
        plan = attrs.evolve(plan, microbatch=old.plan.microbatch)  # It may have been halved.
    await context.templates.preload(generation, old.generation.used)  # Not within the pause.
    for rank in plan.own_ranks if plan.outline.policy.standby is None else ():
        context.templates.stand_by(generation, f"consumer-{rank}", rank == 0)
    edits = _edits(was, generation.code)
    deployment = Deployment(generation, plan, generation if wish.data else old.data_generation)
    same_code = not (edits or wish.data) and outline.group_size == old.plan.outline.group_size
    changes = *edits, *_differences(old.plan, plan, wish)
    return Candidate(order.tag, deployment, changes, None if same_code else {})


def _merge(old: Deployment, declared: JobSummary, wish: ReplaceRequest) -> JobSummary:
    """An earlier flag still holds, unless the request or an edit of the file names a new value."""
    was_declared, was = old.generation.description.outline, old.plan.outline
    values = {
        name: getattr(was, name)
        for name in ("ranks", "microbatch", "workers", "slots")
        if getattr(declared, name) == getattr(was_declared, name)
    }
    values["policy"] = {
        name: getattr(was.policy, name)
        for name in attrs.fields_dict(Policy)
        if getattr(declared.policy, name) == getattr(was_declared.policy, name)
    } | parse_policy(wish.policy)
    if (declared.steps, declared.epochs) == (was_declared.steps, was_declared.epochs):
        values |= {"steps": was.steps, "epochs": was.epochs}
    for name in ("ranks", "microbatch"):
        if getattr(wish, name) is not None:
            values[name] = whole(name, getattr(wish, name))
    return override(declared, values)


async def _lengths(
    context: Context, old: Deployment, generation: Generation, wish: ReplaceRequest
) -> Lengths:
    declared, lengths = generation.description.outline, old.plan.lengths
    if not wish.data and not set(declared.sets) <= set(lengths.sets):
        raise JobError("the workers do not have the new evaluation sets; add --data")
    if not wish.data and declared.augmentations != old.plan.outline.augmentations:
        raise JobError("the workers draw the augmentation, so a change of it needs --data")
    has_grouped = old.plan.schedule.is_open or bool(lengths.lanes)
    is_regrouped = declared.sets and declared.group_size != old.plan.outline.group_size
    if not wish.data and has_grouped and is_regrouped:
        raise JobError("with this data, a change of the evaluation's batch_size needs --data")
    if wish.data or declared.has_sampler or declared.has_batch_sampler or lengths.order:
        found = await lengths_of(context, generation)
        if wish.data:
            return found
        # The workers keep the evaluation sets that they have.
        lanes = {name: n for name, n in lengths.lanes.items() if name in declared.sets}
        lanes |= {name: n for name, n in found.lanes.items() if name == TRAINING}
        return attrs.evolve(found, sets=_only(lengths.sets, declared), lanes=lanes)
    dataset = lengths.dataset if declared.length is None else declared.length
    return attrs.evolve(lengths, dataset=dataset, sets=_only(lengths.sets, declared))


async def lengths_of(context: Context, generation: Generation) -> Lengths:
    child = await context.templates.fork(
        generation, "surveyor", WORKER, lambda message: None, generation.code
    )
    try:
        found = await survey(context, child)
    finally:
        await child.stop(0)
    if isinstance(found, Refusal):
        raise Refused(found)
    return found


def _only(sets: dict[str, int | None], outline: JobSummary) -> dict[str, int | None]:
    return {name: sets[name] for name in outline.sets}


def _edits(old: Code, new: Code) -> list[str]:
    now = {source.path: source.text for source in new.sources.values()}
    edits = []
    if (old.path, old.name) != (new.path, new.name):
        edits.append(f"job: {new.path}:{new.name}")
    for source in old.sources.values():
        path = Path(source.path)
        # A module that `train` imports has not been imported by the new code yet.
        text = now.get(source.path) or (path.read_bytes() if path.is_file() else None)
        if text != source.text:
            edits.append(f"edited {os.path.relpath(path, os.path.dirname(new.path))}")
    if old.args != new.args:
        edits.append(f"arguments: {masked(old.args)} → {masked(new.args)}")
    return edits


def _differences(old: Plan, new: Plan, wish: ReplaceRequest) -> list[str]:
    def settings(plan: Plan) -> dict[str, object]:
        return {
            "ranks": plan.ranks,
            "model_parallel": plan.outline.model_parallel,
            "microbatch": plan.microbatch,
            "steps": plan.schedule.total_steps,
            "epochs": plan.schedule.epochs,
            "steps between evaluations": plan.schedule.evaluate_every,
            **attrs.asdict(plan.outline.policy),
        }

    was, now = settings(old), settings(new)
    changes = [f"{name}: {was[name]} → {now[name]}" for name in was if was[name] != now[name]]
    for name, before, after in (
        ("slots", old.outline.slots, new.outline.slots),
        ("on_bad_sample", was["on_bad_sample"], now["on_bad_sample"]),
    ):
        if before != after and not wish.data:
            changes.append(f"the new {name} takes effect only with --data")
    return [*changes, "new workers"] if wish.data else changes
