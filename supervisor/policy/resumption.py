"""This module decides whether a run can continue from a checkpoint, and how exactly.

It goes by the checkpoint's *block*, the plain facts that were saved with the state. A difference
that would give the steps other samples is refused. One that may only change the bits is a *doubt*,
which the user is told of. The block is empty for a `--from` file that Tenure did not write.
"""

from pathlib import Path
from typing import Any

import attrs

from tenure.job import wording
from tenure.job.conventions import Conventions
from tenure.job.cursor import Cursor
from tenure.job.errors import JobError
from tenure.job.schedule import Position
from tenure.state.restoration import Restoration
from tenure.supervisor.plan import Plan, sample_difference
from tenure.supervisor.policy.commands import Say


@attrs.frozen
class Resumption:
    """The checkpoint that this start of the run continues from, and what follows from it."""

    path: Path
    block: dict[str, Any]
    position: Position
    completed: bool
    """The run had already reached its end, so there is nothing to train."""
    plan: Plan
    """The start's plan, with the microbatch that the checkpoint's run had settled on."""
    doubts: tuple[str, ...]
    """Why the continuation may not be bit for bit."""

    def describe_completion(self) -> str:
        extension = "--steps N extends it"
        if self.plan.summary.is_script:
            extension = (
                "to train further, edit the script or give it other arguments with --continue"
            )
        return (
            f"this run is already completed, at step {self.position.step} ({self.path}); "
            f"{extension}; --fresh starts again"
        )

    def announce(self, done: Restoration, training_seed: int | None = None) -> Say:
        """Returns the event that tells the user what was restored, and whether that is exact."""
        doubts = [*self.doubts, *(f"{name} is missing" for name in done.missing)]
        doubts += [f"{name} is not used any more" for name in done.unused if self.block]
        doubts += done.changes
        if self.block:
            saved_seed = Conventions.recorded_in(self.block).training_seed
            if saved_seed is not None and saved_seed != training_seed:
                doubts.append(f"{wording.program()} sets other seeds than the run that wrote it")
        quality = f"not exact: {'; '.join(doubts)}" if doubts else "exact"
        restored = ", ".join(done.restored) or "nothing"
        step, path = self.position.step, str(self.path)
        fields = {"path": path, "step": step, "exact": not doubts, "doubts": doubts}
        message = f"continuing from step {step} of {path} (restored {restored}; {quality})"
        return Say("resumed", message, fields=fields | attrs.asdict(done))


class OtherConventions(JobError):
    """Raised when the job must be imported again, under the seeds that a checkpoint records."""

    def __init__(self, conventions: Conventions) -> None:
        super().__init__("the checkpoint was written under other seeds than `run.json` names")
        self.conventions = conventions


def check_conventions(
    block: dict[str, Any], loaded: Conventions, is_source: bool, is_script: bool = False
) -> None:
    """Raises `OtherConventions` unless the job was loaded as this checkpoint needs.

    A run's own checkpoint decides all its conventions. A `--from` file (`is_source`) begins a new
    run, which takes only the file's edition and settles its own seeds. A script also takes
    the file's entropy, so that an unseeded split of its data stays as it was.
    """
    written = Conventions.recorded_in(block) if block else loaded
    if is_source and is_script:
        if written.build_seed not in (None, loaded.build_seed):
            raise OtherConventions(Conventions(build_seed=written.build_seed))
    elif is_source and written.edition != loaded.edition:
        raise OtherConventions(Conventions(edition=written.edition))
    if not is_source and written != loaded:
        raise OtherConventions(written)


def check_source(source: Path | None, identity: dict[str, Any], owner: str) -> None:
    """Refuses `--from` for a run that has checkpoints, unless it is the file that it began with."""
    if source and identity.get("source") != str(source):
        raise JobError(
            f"{owner} has checkpoints of its own; add --fresh to set them aside, "
            "or leave out --from to continue from them"
        )


def judge(path: Path, block: dict[str, Any], plan: Plan, source_step: int | None) -> Resumption:
    """Returns how the run would continue from a checkpoint, or raises `JobError` if it cannot.

    `source_step` is the value of `--from-step`.
    """
    if not block:
        return _judge_foreign(path, plan, source_step)
    if source_step not in (None, block["step"]):
        raise JobError(f"{path} is from step {block['step']}, so leave out --from-step")
    now = plan.facts()
    doubts = []
    if difference := sample_difference(block, now):
        raise JobError(f"cannot continue from {path}: {difference}; use --fresh to start again")
    if block["asked_microbatch"] == now["asked_microbatch"]:
        # The earlier start may have halved it for lack of memory, and would have to again.
        plan = attrs.evolve(plan, microbatch=block["microbatch"])
    split = block["ranks"], block["microbatch"], block["model_parallel"]
    if split != (plan.ranks, plan.microbatch, plan.summary.model_parallel):
        doubts.append(
            wording.pick(job="the batch is split differently", script="the number of ranks differs")
        )
    if not block["at_boundary"]:
        doubts.append("it was saved within a step or an evaluation")
    position = Position.from_block(block)
    # A run that had reached its end goes on if it has been given more steps or epochs.
    going_on = attrs.evolve(position, stopping=False)
    is_changed = any(block.get(key) != now[key] for key in ("total_steps", "epochs"))
    extended = is_changed and not plan.summary.is_script and not plan.schedule.is_last(going_on)
    position = going_on if extended else position
    completed = block["completed"] and not extended
    return Resumption(path, block, position, completed, plan, tuple(doubts))


def _judge_foreign(path: Path, plan: Plan, source_step: int | None) -> Resumption:
    """Judges a `--from` file that other code has written, and which so says nothing of its run."""
    doubts = []
    if source_step is None:
        doubts.append("no --from-step, so it counts as step 0")
    position = Position(source_step or 0)
    if plan.schedule.epoch_length_unknown and position.step:
        doubts.append("the file does not say where the data stood, so it starts at epoch 0")
        position = attrs.evolve(position, cursor=Cursor(start=position.step))
    return Resumption(path, {}, position, completed=False, plan=plan, doubts=tuple(doubts))
