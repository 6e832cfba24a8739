"""What the training loop needs of the process that it runs in: a consumer, or `--inline`."""

import abc
import time
from collections import defaultdict
from collections.abc import Generator
from typing import Any

import torch.compiler.config

from tenure.actors.coordinator.protocol import Sums
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.actors.template.protocol import Warned
from tenure.data.slots.handle import Unit
from tenure.data.slots.ring import Ring
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.loop.averaging import Averaging
from tenure.loop.batches import StagedBatch, Stager
from tenure.loop.group import Group
from tenure.loop.lockstep import Lockstep
from tenure.loop.losses import Losses
from tenure.loop.protocol import Assignment, Entered, RowKey
from tenure.loop.seeding import Seeding
from tenure.loop.work import Work
from tenure.state.kept import Kept
from tenure.state.parts import Shards
from tenure.state.snapshot import MappedBuffer


class Leave(BaseException):
    """Unwinds `train` when the consumer is to exit without the run being complete."""


class Backend(abc.ABC):
    def __init__(
        self,
        job: Job,
        assignment: Assignment,
        group: Group,
        ring: Ring,
        heartbeat: Heartbeat,
        snapshot: Shards | None,
        losses: Descriptor,
    ) -> None:
        self.job = job
        self.group = group
        self.seeding = Seeding(job, group)
        self.heartbeat = heartbeat
        self.seconds: dict[str, float] = defaultdict(float)
        self.rows: dict[RowKey, bytes] = {}
        self._warned: set[str] = set()
        leaves_out = not assignment.policy.checkpoint_frozen
        self.kept = Kept(assignment.generation, group.device, None, self.warn, leaves_out)
        self.averaging = Averaging(group, self.kept)
        self.parts = 0
        """How many ranks write a part of each snapshot. 0 if rank 0's holds for all."""
        self.lockstep = Lockstep(group, ())
        self.is_borrowing = False
        """The batch in hand is a peer's, and nothing that comes of it counts."""
        self.is_standing_by = False
        """The process is a standby, so its position and its `run.state` are not the run's."""
        self.take_up(assignment, ring, snapshot, losses)
        # So that a restart compiles for the same dynamic shapes, and finds those kernels cached.
        torch.compiler.config.job_id = torch.compiler.config.job_id or assignment.run_id

    def take_up(
        self, assignment: Assignment, ring: Ring, snapshot: Shards | None, losses: Descriptor
    ) -> None:
        self.assignment, self.position = assignment, assignment.position
        self.losses = Losses(losses, assignment, self.group.rank, self.warn)
        self.stager = Stager(self.job, ring, self.group.device, self.heartbeat, self.seconds)
        started_s = time.perf_counter()
        self.kept.open(snapshot)
        self.set_up_s = time.perf_counter()
        """When the set-up began, or went on after a standby's wait."""
        self.opening_s = self.set_up_s - started_s

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.report(Warned(text))

    def is_split(self) -> bool:
        """Whether this rank keeps something that no other has."""
        has_own = bool(self.kept.per_rank or self.kept.may_differ)
        return self.kept.is_sharded() or (has_own and self.group.ranks > 1)

    def check_written(self, buffer: MappedBuffer) -> None:
        if buffer.has_shards and not self.parts:
            raise JobError(
                "run.state or a kept object holds a DTensor, though no kept module, optimizer or "
                "tensor is sharded; keep the sharded model too"
            )

    def seed(self, *purpose: int | str) -> None:
        self.seeding.seed(*purpose)

    def batch(self, source: str, staged: StagedBatch, *purpose: int | str) -> Any:
        """The batch, with the generators seeded for the user's work on it."""
        spec = self.job._spec_of(source)
        seed = self.collate_seed(*purpose) if spec.collate or spec.prepare else 0
        batch = self.stager.deliver(source, staged, seed)
        self.seed(*purpose)
        return batch

    def collate_seed(self, *purpose: int | str) -> int:
        return self.seeding.for_collate(*purpose)

    @abc.abstractmethod
    def enter(self, entered: Entered) -> None:
        """The kept objects are restored, and the loop begins."""

    @abc.abstractmethod
    def await_step(self, step: int) -> Work:
        """Returns when the step may begin, with the whole step's shape; or raises `Leave`."""

    @abc.abstractmethod
    def microbatch(self, unit: Unit, number: int) -> StagedBatch:
        """For the pass of this number through the step."""

    @abc.abstractmethod
    def groups(
        self, source: str, groups: dict[RowKey, range]
    ) -> Generator[StagedBatch, None, None]:
        """Yields these evaluation groups in order. May raise `Leave` between them."""

    @abc.abstractmethod
    def finish(self, step: int, evaluation: bool, logged: Sums, stop: bool, left: bool) -> None:
        """Completes a step or an evaluation, and moves `position`. May raise `Leave`."""

    @abc.abstractmethod
    def report(self, message: object) -> None:
        """Tells the supervisor."""

    def will_rehearse(self) -> bool:
        """Asked once, at the loop's entry. A collective among standbys."""
        return False

    def await_run(self, where: str) -> None:  # noqa: B027
        """A standby waits here until it takes over. `where` is empty after its rehearsal."""

    def abandon_rehearsal(self, error: BaseException) -> None:  # noqa: B027
        """Ends a standby at once, with none of the job's handlers run."""

    def return_abandoned(self) -> None:  # noqa: B027
        """Gives back the slots of the groups that a failed `map` had asked for."""

    def idle(self, seconds: float) -> None:  # noqa: B027
        """Waits up to this long within an evaluation. May raise `Leave`."""

    def before_update(self) -> None:  # noqa: B027
        """An optimizer is about to step."""
