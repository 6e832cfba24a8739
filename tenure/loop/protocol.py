"""What the training loop is told of its run, and what it reports."""

from typing import Any, NamedTuple

import attrs

from tenure.actors.coordinator.protocol import Sums
from tenure.data.lengths import Lengths
from tenure.job.declaration import Policy
from tenure.job.schedule import TRAINING, Position, Schedule
from tenure.job.skips import Skips
from tenure.state.restoration import Restoration


@attrs.frozen
class Assignment:
    """What a consumer needs to know of its run."""

    directory: str
    run_id: str
    generation: str
    """Differs between any two imports of the job's code."""
    schedule: Schedule
    lengths: Lengths
    policy: Policy
    ranks: int
    own_ranks: range
    """Those on this host."""
    microbatch: int | None
    cuda: bool
    position: Position
    highest_step: int
    """The highest ever committed."""
    retained_steps: int
    """How many steps the slots can hold for replay, and so the most between two snapshots."""
    facts: dict[str, Any]
    """What every checkpoint records of the run."""
    ahead_steps: int = 1
    """How many steps are kept loaded beyond the frontier."""
    audit: str = ""
    """A file in which `tenure check` wants a trace."""
    kill_after: tuple[int, ...] = ()
    lends: bool = False
    """The ledger keeps a step's slots until the step after it is covered."""
    model_parallel: int = 1
    skips: Skips = attrs.Factory(Skips)
    until: Position | None = None
    """Where a rewind's replay is to leave the loop."""

    @property
    def replicas(self) -> int:
        """How many shares a batch has."""
        return self.ranks // self.model_parallel

    @property
    def turns(self) -> int:
        """How many microbatches the largest share of a full batch has."""
        largest = -(-self.schedule.batch_size // self.replicas)
        return largest if self.has_bundles else -(-largest // (self.microbatch or largest))

    @property
    def threads_shared_by(self) -> int:
        """On the CPU the threads change the bits, so they must not depend on the hosts."""
        return len(self.own_ranks) if self.cuda else self.ranks

    @property
    def is_streamed(self) -> bool:
        return TRAINING in self.lengths.lanes

    @property
    def has_bundles(self) -> bool:
        return self.schedule.is_open and not self.is_streamed


class RowKey(NamedTuple):
    step: int
    call: int
    """Which call of `map` in the evaluation after that step."""
    source: str
    group: int


@attrs.frozen
class RowFinished:
    key: RowKey
    row: bytes


@attrs.frozen
class Skipped:
    """From rank 0, with all ranks' samples."""

    step: int
    samples: list[dict[str, int]]
    named: str


@attrs.frozen
class Entered:
    """The rank has restored what it keeps, and is in the loop."""

    device: str
    restoration: Restoration
    logged: Sums
    parts: int = 0
    """How many ranks write a part of each snapshot. 0 if rank 0's holds for all."""
    seconds: dict[str, float] = attrs.Factory(dict)
    """What the `process group`, the `set-up` and the `restore` have taken."""
    training_seed: int | None = None
    """Of the run's conventions, which the first set-up has settled."""
