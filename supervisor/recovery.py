"""What a failure is, whose fault it was, and what to do about it. Pure: no I/O and no clock."""

import math
import re
from collections.abc import Sequence
from typing import Any

import attrs

from ..actors.errors import JobError
from ..actors.job import Policy
from ..actors.phases import Clock, Phase
from ..actors.runtime.restart import backoff_s
from ..actors.slots.memory import format_bytes

_DERIVED_LEAST_S = 60.0
_DERIVED_FACTOR = 20
_COMPILE_S = 1800.0
_FIRST = {Clock.FIRST_STEP: Clock.STEP, Clock.FIRST_GROUP: Clock.GROUP}
_IN_A_COLLECTIVE = re.compile(r"torch/(distributed/|autograd/graph\.py|nn/parallel/)")


class HostLost(JobError):
    def __init__(self, node: int, cause: str) -> None:
        super().__init__(f"host {node} was lost: {cause}")
        self.node = node
        self.cause = cause


@attrs.frozen
class Failure:
    actor: str
    cause: str
    detail: str = ""
    """A traceback or a stack."""
    kind: str = "error"
    """A consumer's `Failed.kind`; or `death`, `hang`, `data`, `requested`, or `host`."""
    rank: int | None = None
    phase: Phase | None = None
    step: int = 0
    in_step: bool = False
    """In that step, and not after it."""
    shortfall_bytes: int | None = None
    on_gpu: bool = False
    stacks: dict[int, str] = attrs.Factory(dict)

    @classmethod
    def of(cls, error: JobError) -> "Failure":
        """Of an error that kept the consumers from starting."""
        if isinstance(error, HostLost):
            return cls(f"host {error.node}", error.cause, kind="host")
        return cls("job", str(error), getattr(error, "detail", ""), "data")

    def to_json(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"phase": None if self.phase is None else str(self.phase)}

    def __str__(self) -> str:
        if self.kind == "data":
            return self.cause
        where = f"{'in' if self.in_step else 'after'} step {self.step}"
        if self.kind == "host":
            return f"{self.actor} was lost {where}: {self.cause}"
        if self.phase is None:
            return f"the {self.actor} failed {where}: {self.cause}"
        text = f"rank {self.rank} failed {where} ({self.phase}): {self.cause}"
        if self.shortfall_bytes:
            text += f" ({format_bytes(self.shortfall_bytes)} short)"
        return text


@attrs.frozen
class Retry:
    delay_s: float = 0.0


@attrs.frozen
class Shrink:
    microbatch: int


@attrs.frozen
class GiveUp:
    pass


class RecoveryPolicy:
    def __init__(self, highest_step: int) -> None:
        self.highest_step = highest_step
        self.streak: list[Failure] = []
        """The failures since the run last passed its highest step."""

    def on_commit(self, step: int) -> None:
        if step > self.highest_step:
            self.highest_step = step
            self.streak.clear()

    def on_failure(
        self, failure: Failure, retries: int, microbatch: int | None, share: int
    ) -> Retry | Shrink | GiveUp:
        if failure.kind in ("requested", "host"):
            return Retry()
        splittable = failure.kind == "memory" and failure.in_step and microbatch is not None
        if splittable and (size := min(microbatch or 0, share)) > 1:
            return Shrink(-(-size // 2))
        self.streak.append(failure)
        final = splittable or failure.kind in ("refusal", "exit", "clean exit", "data")
        if final or len(self.streak) > retries:
            return GiveUp()
        return Retry(backoff_s(len(self.streak), 0.05))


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
    return Failure(
        f"consumer-{blamed.rank}",
        "stopped by a signal" if blamed.stopped else cause,
        blamed.stack,
        "hang",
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


class Timeouts:
    """The policy's time limits, or generous ones derived from the times seen."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._longest_s: dict[int, float] = {}
        self._least_s: dict[int, float] = {}

    def limit_s(self, clock: int) -> float:
        if clock not in set(Clock):
            return math.inf
        fixed = self.policy.sample_timeout if clock == Clock.SAMPLE else self.policy.step_timeout
        if fixed is not None:
            return fixed
        if clock in _FIRST:
            return self.limit_s(_FIRST[Clock(clock)]) + _COMPILE_S
        longest_s = self._longest_s.get(clock, 0.0)
        return max(self._least_s.get(clock, _DERIVED_LEAST_S), round(_DERIVED_FACTOR * longest_s))

    def observe(self, clock: int, took_s: float) -> None:
        self._longest_s[clock] = max(took_s, self._longest_s.get(clock, 0.0))
        if clock in _FIRST:  # Until a second step has run, the first is all there is to go by.
            later = _FIRST[Clock(clock)]
            self._least_s[later] = max(2 * took_s, self._least_s.get(later, _DERIVED_LEAST_S))

    def on_hang(self, clock: int) -> None:
        """A derived limit may have been wrong, so the next attempt gets longer."""
        if clock in (Clock.SAMPLE, Clock.STEP, Clock.GROUP):
            self._least_s[clock] = 3 * self.limit_s(clock)
