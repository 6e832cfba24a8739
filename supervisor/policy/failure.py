"""Describes a failure, and works out which rank is to blame when the ranks hang."""

import re
from collections.abc import Sequence
from typing import Any

import attrs

from tenure.actors.phases import Clock, Phase
from tenure.actors.runtime.child import FROZEN
from tenure.data.slots.memory import format_bytes
from tenure.job import wording
from tenure.job.errors import FailureKind, JobError, refusal_from

_IN_A_COLLECTIVE = re.compile(r"torch/(distributed/|autograd/graph\.py|nn/parallel/)")


class HostLost(JobError):
    """Raised by whatever was waiting for another host when that host was given up."""

    def __init__(self, node: int, cause: str, silent_s: float = 0.0) -> None:
        super().__init__(f"host {node} was lost: {cause}")
        self.node = node
        self.cause = cause
        self.silent_s = silent_s


@attrs.frozen
class Failure:
    """What has ended an attempt. Its fields are the keys of a `failure` in `events.jsonl`."""

    actor: str
    cause: str
    detail: str = ""
    """A traceback or a stack."""
    kind: FailureKind = FailureKind.ERROR
    rank: int | None = None
    phase: Phase | None = None
    step: int = 0
    in_step: bool = False
    """Whether it came during `step`, rather than after that step's commit."""
    shortfall_bytes: int | None = None
    """How much memory was lacking, if the error says so."""
    on_gpu: bool = False
    stacks: dict[int, str] = attrs.Factory(dict)
    """Every rank's stack, after a hang."""
    unnoticed_s: float = 0.0
    """How long before its report it happened."""
    is_bad_loss: bool = False
    is_bad_sample: bool = False
    exit_status: int = 1

    @classmethod
    def of(cls, error: JobError) -> "Failure":
        """Returns the failure for an error that has kept the consumers from starting."""
        if isinstance(error, HostLost):
            return cls(
                f"host {error.node}", error.cause, kind=FailureKind.HOST, unnoticed_s=error.silent_s
            )
        return cls("job", str(error), refusal_from(error).detail, FailureKind.DATA)

    def to_json(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"phase": None if self.phase is None else str(self.phase)}

    def __str__(self) -> str:
        if self.kind in (FailureKind.DATA, FailureKind.UNREAPED):
            return self.cause
        where = f"{'in' if self.in_step else 'after'} step {self.step}"
        if self.kind is FailureKind.HOST:
            return f"{self.actor} was lost {where}: {self.cause}"
        if self.phase is None:
            return f"the {self.actor} failed {where}: {self.cause}"
        text = f"rank {self.rank} failed {self._place(where)}: {self.cause}"
        if self.shortfall_bytes:
            text += f" ({format_bytes(self.shortfall_bytes)} short)"
        return text

    def _place(self, where: str) -> str:
        """Says where a rank was. `where` is a phrase such as "in step 7"."""
        if self.phase is Phase.SETUP:
            return "in its set-up"
        if self.phase is Phase.AFTER_THE_LOOP:
            return f"after the training loop, which ended at step {self.step}"
        with_phase = f"{where} ({self.phase})"
        if self.phase in (Phase.FORWARD, Phase.BACKWARD):  # These cover all of a script's step.
            return wording.pick(job=with_phase, script=where)
        return with_phase


@attrs.frozen
class RankStack:
    """Where one rank was when some rank ran out of time."""

    rank: int
    stopped: bool
    """Whether a signal had stopped its process."""
    phase: int
    stack: str


def blame_hang(
    suspect: int, cause: str, clock: int, stacks_of_ranks: Sequence[RankStack]
) -> Failure:
    """Returns the failure of the rank that hangs, given the rank that first ran out of time."""
    blamed = next(each for each in stacks_of_ranks if each.rank == suspect)
    stopped = [each.stopped for each in stacks_of_ranks]
    # Evaluation groups do not wait for each other, so there the clock names the right rank.
    if any(stopped) or clock not in (Clock.FIRST_GROUP, Clock.GROUP):
        phases, stacks = (
            [each.phase for each in stacks_of_ranks],
            [each.stack for each in stacks_of_ranks],
        )
        blamed = stacks_of_ranks[hung_rank(stopped, phases, stacks)]
    if clock == Clock.MEETING:
        cause = f"{cause} while the ranks were to meet"
    return Failure(
        f"consumer-{blamed.rank}",
        FROZEN.cause if blamed.stopped else cause,
        blamed.stack,
        FailureKind.HANG,
        blamed.rank,
        Phase(blamed.phase),
        stacks={each.rank: each.stack for each in stacks_of_ranks},
    )


def hung_rank(stopped: Sequence[bool], phases: Sequence[int], stacks: Sequence[str]) -> int:
    """Returns the rank that the others are waiting for, since all run out of time together.

    A stopped process is the culprit. Failing that, it is a rank that is neither waiting for a
    commit nor inside a collective, and of those the one that has got least far in its step.
    """

    def innocence(rank: int) -> tuple[bool, bool, bool, int]:
        # A stack lists the main thread last, with its innermost frame first.
        *others, main = stacks[rank].split("\n\n")
        frames = main.splitlines()[1:]
        waits = bool(frames and _IN_A_COLLECTIVE.search(frames[0]))
        # On a GPU the user's backward hooks run in a thread that Python did not start.
        waits &= not any('File "' in thread and "_bootstrap" not in thread for thread in others)
        return not stopped[rank], phases[rank] == Phase.WAITING, waits, phases[rank]

    return min(range(len(stacks)), key=innocence)
