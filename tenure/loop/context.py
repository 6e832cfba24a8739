"""This module defines `Rank` and `RankContext`, the records of what one rank has."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch.compiler.config

from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.data.slots.ring import Ring
from tenure.job import wording
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.loop.averaging import Averaging
from tenure.loop.batches import StagedBatch, Stager
from tenure.loop.group import Group
from tenure.loop.lockstep import Lockstep
from tenure.loop.losses import Losses
from tenure.loop.protocol import Assignment, RowKey
from tenure.loop.seeding import Seeding
from tenure.loop.stopwatch import Stopwatch
from tenure.state.kept import Kept
from tenure.state.revisions import DataWatch
from tenure.state.shards import Shards


class Rank:
    """What any rank has, a script's too: its process group, its state and its place in the run.

    The loop and its commit channel share one `Rank`. A standby's is attached to the run at the
    takeover, which replaces `assignment`, `position` and `losses`. So read those from the rank each
    time, and do not hold on to them.
    """

    on_warning: Callable[[str], None]
    """Receives each distinct warning. The loop points it at its commit channel."""

    def __init__(
        self,
        assignment: Assignment,
        group: Group,
        heartbeat: Heartbeat,
        *,
        snapshot: Shards | None,
        losses: Descriptor,
        data: DataWatch | None = None,
    ) -> None:
        self.group = group
        self.heartbeat = heartbeat
        self.kept = Kept(
            assignment.attempt.generation,
            _own_device(assignment, group),
            saved=None,
            warn=self.warn,
            data=data,
            leaves_out_frozen=not assignment.policy.checkpoint_frozen,
            ignored_paths=assignment.policy.ignore,
        )
        self.shards = 0
        """How many ranks write a shard of each snapshot. It is 0 if rank 0's holds for all."""
        self.seconds: dict[str, float] = defaultdict(float)
        """How long the rank has spent on each kind of work, such as `training` or `waiting`."""
        self.stopwatch = Stopwatch(group.rank)
        self.is_standing_by = False
        """The process is a standby, so its position and its `run.state` are not the run's."""
        self._warned: set[str] = set()
        self.attach(assignment, snapshot=snapshot, losses=losses)
        # With a job ID a restart compiles for the same dynamic shapes, and finds them cached.
        torch.compiler.config.job_id = torch.compiler.config.job_id or assignment.run_id

    def attach(
        self, assignment: Assignment, *, snapshot: Shards | None, losses: Descriptor
    ) -> None:
        """Takes on an assignment and its shared memory, and starts the accounts afresh."""
        self.seconds.clear()
        self.evaluations = 0
        """How many evaluations the rank has finished."""
        self._warned.clear()
        self.assignment = assignment
        self.position = assignment.attempt.start
        """The last commit. Only the commit channel moves it."""
        self.losses = Losses(losses, assignment, self.group.rank, self.warn)
        started_s = time.perf_counter()
        self.kept.open(snapshot)
        self.attached_s = time.perf_counter()
        """When the job's set-up began, or went on after a standby's wait."""
        self.opening_s = self.attached_s - started_s
        """How long it took to open the snapshot, which counts as part of the restore."""

    def warn(self, text: str) -> None:
        """Warns the user, once for each text."""
        if text not in self._warned:
            self._warned.add(text)
            self.on_warning(text)

    def agree_on_shards(self) -> None:
        """Decides with the other ranks whether each writes a shard. It is a collective."""
        is_split_anywhere = self.group.sum(self.is_split()) > 0
        self.shards = self.group.ranks if is_split_anywhere else 0

    def is_split(self) -> bool:
        """Returns whether this rank keeps state that no other rank has."""
        has_own = bool(self.kept.per_rank or self.kept.may_differ)
        return self.kept.is_sharded() or (has_own and self.group.ranks > 1)

    def check_shards(self, has_shards: bool) -> None:
        """Refuses a snapshot with a DTensor in it unless every rank writes its own shard."""
        if has_shards and not self.shards:
            raise JobError(
                wording.pick(
                    job="run.state or a kept object holds a DTensor, though no kept module, "
                    "optimizer or tensor is sharded; keep the sharded model too",
                    script="the loop holds a DTensor, though no model or optimizer is sharded; "
                    "make the sharded model before the loop",
                )
            )


class RankContext(Rank):
    """The `Rank` of a job file, which also has the job, its seeds and its batches.

    A standby's takeover replaces `stager` too.
    """

    def __init__(
        self,
        job: Job,
        assignment: Assignment,
        group: Group,
        heartbeat: Heartbeat,
        *,
        ring: Ring,
        snapshot: Shards | None,
        losses: Descriptor,
    ) -> None:
        self.job = job
        self.seeding = Seeding(job, group)
        self.data = DataWatch(job, self.warn)
        super().__init__(
            assignment, group, heartbeat, snapshot=snapshot, losses=losses, data=self.data
        )
        self.averaging = Averaging(group, self.kept)
        self.lockstep = Lockstep(group, ())
        self.rows: dict[RowKey, bytes] = {}
        """The packed results of the groups that are finished in the present evaluation."""
        self.is_borrowing = False
        """The current batch is another rank's, and nothing that comes of it counts."""
        self.read_from(ring)

    def read_from(self, ring: Ring) -> None:
        """Takes the batches from these slots from now on."""
        self.stager = Stager(self.job, ring, self.group.device, self.heartbeat, self.seconds)

    def deliver(self, source: str, staged: StagedBatch, *purpose: int | str) -> Any:
        """Returns the finished batch, and seeds the generators for the job's work on it."""
        spec = self.job._spec_of(source)
        seed = self.seeding.for_collate(*purpose) if spec.collate or spec.prepare else 0
        batch = self.stager.deliver(source, staged, seed)
        self.seeding.seed(*purpose)
        return batch


def _own_device(assignment: Assignment, group: Group) -> torch.device:
    """A script chooses its GPUs only as it runs, so they are numbered from its local rank."""
    if assignment.is_script and assignment.cuda:
        return torch.device("cuda", assignment.own_ranks.index(group.rank))
    return group.device
