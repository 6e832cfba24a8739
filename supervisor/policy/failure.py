"""What a failure is, and whose fault it was."""

import re
from collections.abc import Sequence
from typing import Any

import attrs

from tenure.actors.phases import Clock, Phase
from tenure.actors.runtime.child import FROZEN
from tenure.data.slots.memory import format_bytes
from tenure.job.errors import JobError, Kind, refusal_from

_IN_A_COLLECTIVE = re.compile(r"torch/(distributed/|autograd/graph\.py|nn/parallel/)")


class HostLost(JobError):
    def __init__(self, node: int, cause: str, silent_s: float = 0.0) -> None:
        super().__init__(f"host {node} was lost: {cause}")
        self.node = node
        self.cause = cause
        self.silent_s = silent_s


@attrs.frozen
class Failure:
    actor: str
    cause: str
    detail: str = ""
    """A traceback or a stack."""
    kind: Kind = Kind.ERROR
    rank: int | None = None
    phase: Phase | None = None
    step: int = 0
    in_step: bool = False
    """In that step, and not after it."""
    shortfall_bytes: int | None = None
    on_gpu: bool = False
    stacks: dict[int, str] = attrs.Factory(dict)
    unnoticed_s: float = 0.0
    is_bad_loss: bool = False

    @classmethod
    def of(cls, error: JobError) -> "Failure":
        """Of an error that kept the consumers from starting."""
        if isinstance(error, HostLost):
            return cls(
                f"host {error.node}", error.cause, kind=Kind.HOST, unnoticed_s=error.silent_s
            )
        return cls("job", str(error), refusal_from(error).detail, Kind.DATA)

    def to_json(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"phase": None if self.phase is None else str(self.phase)}

    def __str__(self) -> str:
        if self.kind in (Kind.DATA, Kind.UNREAPED):
            return self.cause
        where = f"{'in' if self.in_step else 'after'} step {self.step}"
        if self.kind is Kind.HOST:
            return f"{self.actor} was lost {where}: {self.cause}"
        if self.phase is None:
            return f"the {self.actor} failed {where}: {self.cause}"
        text = f"rank {self.rank} failed {where} ({self.phase}): {self.cause}"
        if self.shortfall_bytes:
            text += f" ({format_bytes(self.shortfall_bytes)} short)"
        return text


@attrs.frozen
class Sighting:
    rank: int
    stopped: bool
    phase: int
    stack: str


def blame_hang(suspect: int, cause: str, clock: int, sightings: Sequence[Sighting]) -> Failure:
    """The failure behind the suspect's running out of time on this clock."""
    blamed = next(each for each in sightings if each.rank == suspect)
    stopped = [each.stopped for each in sightings]
    # Evaluation groups do not wait for each other, so there the clock names the right rank.
    if any(stopped) or clock not in (Clock.FIRST_GROUP, Clock.GROUP):
        phases, stacks = [each.phase for each in sightings], [each.stack for each in sightings]
        blamed = sightings[hung_rank(stopped, phases, stacks)]
    if clock == Clock.MEETING:
        cause = f"{cause} while the ranks were to meet"
    return Failure(
        f"consumer-{blamed.rank}",
        FROZEN.cause if blamed.stopped else cause,
        blamed.stack,
        Kind.HANG,
        blamed.rank,
        Phase(blamed.phase),
        stacks={each.rank: each.stack for each in sightings},
    )


def hung_rank(stopped: Sequence[bool], phases: Sequence[int], stacks: Sequence[str]) -> int:
    """Which rank the others are waiting for: all of them run out of time together."""

    def innocence(rank: int) -> tuple[bool, bool, bool, int]:
        *others, main = stacks[rank].split("\n\n")
        frames = main.splitlines()[1:]
        waits = bool(frames and _IN_A_COLLECTIVE.search(frames[0]))
        # On a GPU the user's backward hooks run in a thread that Python did not start.
        waits &= not any('File "' in thread and "_bootstrap" not in thread for thread in others)
        return not stopped[rank], phases[rank] == Phase.WAITING, waits, phases[rank]

    return min(range(len(stacks)), key=innocence)
