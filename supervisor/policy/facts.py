"""Holds where a run stands, and the parts that each follow one subject of it.

`run.py` and `failing.py` decide on this state. The few changes that both of them make are here.
"""

import itertools

import attrs

from tenure.job.errors import Refusal
from tenure.job.skips import Skips
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.policy import events
from tenure.supervisor.policy.absence import MissingHosts
from tenure.supervisor.policy.attempt import AttemptMachine
from tenure.supervisor.policy.commands import Outbox, RunState
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.generation import Generation
from tenure.supervisor.policy.modes import Goal, Mode, checked_move
from tenure.supervisor.policy.outage import Outage
from tenure.supervisor.policy.pausing import Pausing
from tenure.supervisor.policy.recovery import RecoveryPolicy
from tenure.supervisor.policy.replacing import Replacing
from tenure.supervisor.policy.resumption import Resumption
from tenure.supervisor.policy.rewinding import Rewinding
from tenure.supervisor.policy.saving import Saving
from tenure.supervisor.policy.skipping import Skipping
from tenure.supervisor.policy.standbys import StandbyPolicy


@attrs.frozen(kw_only=True)
class Options:
    """How the run was started."""

    hold: bool = False
    """Whether to wait for new code after a lasting failure, instead of ending."""
    spare_retries: int = 0
    """Retries beyond the policy's, for the kills that `tenure check` plants."""
    is_check: bool = False
    """The run is `tenure check`'s own, which the user can neither hold nor start again."""
    restarts: bool = True
    """It is false under `--inline`, where `train` runs in this process and cannot be restarted."""
    host_wait_s: float = 0.0
    """How long a lost host has to come back."""
    skips: Skips = attrs.Factory(Skips)
    rewind: events.Rewind | None = None
    """A rewind to do before anything else."""
    only_rewinds: bool = False
    """Whether to stop once that rewind has arrived."""


class RunFacts:
    """The state of a run's machine. Only the policy may change it."""

    def __init__(self, first: Generation, resumption: Resumption | None, options: Options) -> None:
        self.mode = Mode.BETWEEN_ATTEMPTS
        self.state = RunState.STARTING
        self.attempt: AttemptMachine | None = None
        self.snapshot = resumption.position if resumption else None
        """The position of the newest snapshot, from which the next attempt starts."""
        self.durable = self.snapshot
        """The position of the newest snapshot that no rollback can undo. Only that is saved."""
        self.refusal: Refusal | None = None
        """It is set if the run has ended because its input is wrong."""
        self.options = options
        self.resumption = resumption
        """The checkpoint that the run started from, until the user has been told of it."""
        self.failure: Failure | None = None
        """Why the run is held or has failed."""
        self.final_state = RunState.STOPPED
        self.attempt_numbers = itertools.count(1)
        self.stopped_training_s = 0.0
        self.retry_at_s = 0.0
        self.snapshot_loss = ""
        """Why the snapshot cannot be restored, until the run has fallen back to a checkpoint."""
        self.needs_earlier_samples = False
        """Whether the snapshot has moved back further than the slots reach."""
        self.rewind_save = 0
        """The number of the save that the mode `SAVING_FOR_REWIND` waits for."""

        out = self.out = Outbox()
        rewind = events.RewindAsked(0, options.rewind) if options.rewind else None
        self.pausing = Pausing(out)
        self.replacing = Replacing(out, first)
        self.rewinding = Rewinding(out, rewind)
        self.standbys = StandbyPolicy(out)
        self.saving = Saving(out, LIMITS.hold_s if options.restarts else 0.0)
        self.recovery = RecoveryPolicy(self.step)
        self.skipping = Skipping(out, options.skips, self.step)
        self.outage = Outage(out, first.plan)
        self.missing_hosts = MissingHosts(out, options.host_wait_s)

    @property
    def step(self) -> int:
        """The last step that is committed and that no failure has undone."""
        position = self.attempt.position if self.attempt else self.snapshot
        return position.step if position else 0

    @property
    def goal(self) -> Goal:
        return self.pausing.goal

    def move(self, mode: Mode) -> None:
        self.mode = checked_move(self.mode, mode)

    def save_progress(self) -> None:
        """Writes a checkpoint in the background, unless nothing has been trained yet."""
        if self.durable and self.durable.step:
            self.saving.in_background()

    def roll_back(self, refusal: Refusal) -> None:
        self.snapshot = self.durable
        self.skipping.go_back(self.step)
        self.recovery.streak.clear()
        self.replacing.drop(refusal)

    def end(
        self, state: RunState, reason: str = "the run ended before it could be replaced"
    ) -> None:
        """Writes the last checkpoint. The run takes on `state` once that is settled."""
        self.move(Mode.CLOSING)
        self.final_state, self.snapshot = state, self.durable
        self.standbys.dismiss()
        self.replacing.close(reason)
        self.rewinding.close()
        was_stopped = self.goal is Goal.STOP and not self.options.only_rewinds
        is_interrupted = state is RunState.FAILED or (state is RunState.STOPPED and was_stopped)
        self.saving.close(
            self.durable,
            completed=state is RunState.COMPLETED,
            is_interrupted=is_interrupted and not self.options.is_check,
        )
