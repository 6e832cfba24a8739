"""This module implements the `Stage` of one rank of a script, over a commit channel.

Invariants:
- Nothing that goes wrong in a call of the stage reaches the script, and nor does an order to halt.
  The process ends inside that call, so none of the script's `except` and `finally` blocks run.
- The stage seeds nothing, and draws nothing from the script's generators.
"""

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tenure.actors.consumer.protocol import StartAgain
from tenure.actors.consumer.standby import StandbyTakeover
from tenure.actors.coordinator.protocol import Sums
from tenure.actors.phases import Clock, Phase
from tenure.actors.template.code import Code
from tenure.actors.template.protocol import FilesRead, Warned
from tenure.files.guard import user_files
from tenure.job.errors import JobError, Refusal, Refused
from tenure.loop.audit import Audit
from tenure.loop.context import Rank
from tenure.loop.interfaces import CommitChannel, CommitRequest
from tenure.loop.passes import LossLimitExceeded
from tenure.loop.protocol import Entered, Skipped, StepsExpected
from tenure.loop.run import loggable
from tenure.scripts import pins
from tenure.scripts.evaluations import EvaluationWatch
from tenure.scripts.skipping import SkippedStep
from tenure.state.kept import Kept
from tenure.state.restoration import Restoration
from tenure.state.shards import Shards

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

Ending = Callable[[BaseException | StartAgain], NoReturn]
"""Ends the process: for a `Leave` in good order, and for any other exception as a failure."""


class ScriptChannel(CommitChannel, Protocol):
    """The commit channel of a script, which has no batch source to do the waiting for it."""

    def await_permission(self, step: int) -> object:
        """Waits until every rank is ready for the step. May raise `Leave`."""

    def settled_snapshot(self) -> Shards:
        """Waits until a restart would begin at the newest snapshot, and returns that snapshot."""


def _uncatchable(
    method: Callable[Concatenate["RankStage", Arguments], Result],
) -> Callable[Concatenate["RankStage", Arguments], Result]:
    """Makes an exception in the method end the process, in place of unwinding the script."""

    @functools.wraps(method)
    def guarded(stage: "RankStage", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return method(stage, *args, **kwargs)
        except BaseException as error:
            stage.end(error)

    return guarded


class RankStage:
    """The `Stage` of a consumer, of a standby or of an inline run. `Stage` explains each call."""

    def __init__(
        self,
        context: Rank,
        code: Code,
        channel: ScriptChannel | StandbyTakeover[ScriptChannel],
        ending: Ending,
    ) -> None:
        self._context = context
        self._code = code
        self._ending = ending
        self._logged: dict[str, list[float | torch.Tensor]] = defaultdict(list)
        self._is_rehearsing = False
        self._restoration = Restoration()
        self._seconds: dict[str, float] = {}
        self._expected_steps = 0
        self._first_step = 0
        """The first step of this process or of the present loop, which may have to compile."""
        self._step_began_s = 0.0
        self._evaluations = EvaluationWatch()
        self._evaluations.install()
        self._skipped: SkippedStep | None = None
        self._takeover: StandbyTakeover[ScriptChannel] | None = None
        if isinstance(channel, StandbyTakeover):
            self._takeover, context.is_standing_by = channel, True
            self._report = channel.channel.report
        else:
            self._connect(channel)
        context.on_warning = lambda text: self._report(Warned(text))

    @property
    def kept(self) -> Kept:
        return self._context.kept

    @property
    def rank(self) -> int:
        return self._context.group.rank

    @property
    def ranks(self) -> int:
        return self._context.group.ranks

    @property
    def first_ranks(self) -> int:
        return int(pins.of_first_start(self._context.assignment, "ranks", self.ranks))

    @property
    def began_s(self) -> float:
        return float(pins.of_first_start(self._context.assignment, "began_s", time.time()))

    @property
    def step(self) -> int:
        return self._context.position.step

    @property
    def highest_step(self) -> int:
        return max(self._context.assignment.attempt.highest_step, self.step)

    @property
    def is_standing_by(self) -> bool:
        return self._context.is_standing_by

    @property
    def is_private(self) -> bool:
        return bool(self._code.files.scratch or self._context.assignment.attempt.until)

    @property
    def first_loop(self) -> str:
        return self._context.assignment.attempt.first_loop

    @property
    def run_id(self) -> str:
        return self._context.assignment.run_id

    @property
    def rewinds(self) -> int:
        return self._context.assignment.rewinds

    @property
    def is_fork(self) -> bool:
        return self._code.files.fork is not None

    def pin(self, key: str, choose: Callable[[], Any]) -> Any:
        return pins.pin(self._context.assignment, key, choose)

    # Standing by

    @_uncatchable
    def agree_to_rehearse(self) -> bool:
        if self._takeover and self.is_standing_by:
            self._is_rehearsing = self._takeover.agree_to_rehearse()
        return self._is_rehearsing

    @_uncatchable
    def await_takeover(self, where: str) -> None:
        if not (self._takeover and self.is_standing_by):
            return
        if self._is_rehearsing:
            if where:
                raise JobError(f"its rehearsal would have to wait {where}")
            self._is_rehearsing = False
        self._connect(self._takeover.wait(where))

    def abandon_standby(self, error: BaseException) -> NoReturn:
        self.end(error)

    # The steps

    @_uncatchable
    def restore(self) -> None:
        context, started_s = self._context, time.perf_counter()
        context.heartbeat.phase = Phase.RESTORE
        if checksums := user_files.enter(context.position.order):
            self._report(FilesRead(checksums))
        if self.step:  # The set-up has logged the same in the run's first process.
            self._logged.clear()
        context.agree_on_shards()
        self._restoration = context.kept.restore()
        self._seconds = {
            "set-up": started_s - context.attached_s,
            "restore": time.perf_counter() - started_s + context.opening_s,
        }

    @_uncatchable
    def enter(self, first_loop: str) -> None:
        context = self._context
        self._first_step = self.step + 1
        self._evaluations.forget_set_up()
        self._channel.enter(
            Entered(
                str(context.group.device),
                self._restoration,
                {},
                context.shards,
                self._seconds,
                training_seed=0,
                first_loop=first_loop,
            )
        )
        context.heartbeat.phase = Phase.AFTER_THE_LOOP  # It may stand at the end of its last loop.

    @_uncatchable
    def begin_step(self) -> None:
        if self.is_standing_by:
            return
        context, number = self._context, self.step + 1
        if context.assignment.audit:
            Audit(context).before_step(number)
        self._channel.await_permission(number)
        if number in context.assignment.attempt.skips:
            self._skipped = SkippedStep(context.kept)
            if self.rank == 0:
                self._report(Skipped(number, [], "it runs, and its update is taken back"))
        clock = Clock.FIRST_STEP if number == self._first_step else Clock.STEP
        context.heartbeat.begin(clock, number)
        context.heartbeat.phase = Phase.FORWARD
        self._step_began_s = time.perf_counter()

    @_uncatchable
    def end_step(self, *, ends_loop: bool, has_update: bool = True) -> None:
        context = self._context
        if self.is_standing_by or (context.position.evaluated and not has_update):
            return
        if self._skipped:
            self._skipped.end()
            self._skipped = None
        logged = self._take_logged()  # This waits for the GPU, so the clock must still run.
        context.heartbeat.rest()
        evaluating_s = self._count_evaluation()
        if self._step_began_s:
            step_s = time.perf_counter() - self._step_began_s
            context.seconds["training"] += max(step_s - evaluating_s, 0.0)
        number = self.step + 1 if has_update else self.step
        user_files.commit((number, ends_loop))
        self._channel.commit(
            CommitRequest(number, logged, is_evaluation=not has_update, left=ends_loop)
        )
        if ends_loop:
            self._channel.settled_snapshot()
            if context.assignment.audit:
                Audit(context).after()
            context.losses.collect(wait=True)
            context.heartbeat.phase = Phase.AFTER_THE_LOOP
            self._first_step = number + 1

    @_uncatchable
    def newest_snapshot(self) -> Shards:
        return self._channel.settled_snapshot()

    def conclude(self) -> Sums:
        """Returns what the script has logged since its last step. It has ended well."""
        if self.is_standing_by:
            raise JobError("the script ended before it came to its training loop")
        self._context.heartbeat.rest()
        self._count_evaluation()
        return self._take_logged()

    # Reports

    def log(self, name: str, value: Any) -> None:
        if name not in (
            "step",
            "phase",
        ):  # A row of the metrics has keys of its own by those names.
            with contextlib.suppress(JobError):
                number = loggable(name, value)
                self._logged[name].append(number)

    @_uncatchable
    def check_loss(self, loss: torch.Tensor) -> None:
        context, number = self._context, self.step + 1
        context.stopwatch.before_backward(loss)
        # Only an update shows that a loop trains, so the first step's losses come before it begins.
        is_training = number == 1 or context.heartbeat.phase == Phase.FORWARD
        if self.is_standing_by or not is_training or number in context.assignment.attempt.skips:
            return
        context.losses.note(number, loss)
        limit = context.assignment.policy.loss_limit
        if limit is not None and (not math.isfinite(value := loss.item()) or value > limit):
            context.heartbeat.phase = Phase.BACKWARD
            raise LossLimitExceeded(
                f"the loss is {value:g}, and loss_limit is {limit:g} "
                f"(see `tenure replay {number} --pdb`)"
            )

    def expect_steps(self, total: int) -> None:
        if total != self._expected_steps and self.rank == self._context.assignment.own_ranks[0]:
            self._expected_steps = total
            self._report(StepsExpected(total))

    def warn(self, text: str) -> None:
        self._context.warn(text)

    # Ending the process

    def refuse(self, reason: str) -> NoReturn:
        self.end(Refused(Refusal(reason)))

    def require_ranks(self, count: int) -> NoReturn:
        self.end(StartAgain(ranks=count))

    def start_again(self, first_loop: str) -> NoReturn:
        if first_loop == self.first_loop:
            self.refuse(
                "the script has not come back to the loop in which it first trained; it must take "
                "the same way to that loop each time that it runs"
            )
        self.end(StartAgain(first_loop=first_loop))

    def end(self, cause: BaseException | StartAgain) -> NoReturn:
        """Ends this process at once."""
        if self._takeover and self.is_standing_by:
            if isinstance(cause, StartAgain):
                cause = JobError("it has taken another course than the training has")
            self._takeover.abandon(cause)
        self._ending(cause)

    def _connect(self, channel: ScriptChannel) -> None:
        self._channel, self._report = channel, channel.report
        register_optimizer_step_pre_hook(self._before_update)

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _before_update(self, *arguments: object) -> None:
        self._evaluations.on_update()
        self._channel.before_update()

    def _count_evaluation(self) -> float:
        """Adds the evaluation since the last boundary to the accounts, and returns its seconds."""
        if (seconds := self._evaluations.take_step()) is None:
            return 0.0
        self._context.evaluations += 1
        self._context.seconds["evaluation"] += seconds
        return seconds

    def _take_logged(self) -> Sums:
        sums = {name: (sum(map(float, each)), len(each)) for name, each in self._logged.items()}
        self._logged.clear()
        return sums
