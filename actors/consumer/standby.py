"""The backend of a consumer that begins as a standby.

Invariants:
- Until it is appointed it has no pipe to the ledger or the coordinator, and no slot or snapshot of
  the run's. So nothing that it does can reach the run.
- Either every rank rehearses or none does.
"""

import gc
import os
from typing import Any

import torch
import wrapt

from tenure.actors.consumer.backend import SupervisedBackend
from tenure.actors.consumer.failure import describe
from tenure.actors.consumer.protocol import Depth, RankSpec, StandbySpec, Waiting
from tenure.actors.phases import Phase
from tenure.actors.runtime.actor import Mailroom
from tenure.actors.template.files import Reads
from tenure.data.slots.handle import Unit
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.loop.batches import StagedBatch
from tenure.loop.work import Work

_TRACKERS = {"wandb": "init", "mlflow": "start_run"}


class StandbyBackend(SupervisedBackend):
    def __init__(
        self, job: Job, standby_spec: StandbySpec, mailroom: Mailroom, reads: Reads
    ) -> None:
        self._depth, self._warmup_batch = standby_spec.depth, standby_spec.warmup_batch
        self._held: list[object] = []
        """What its set-up has had to report."""
        self._is_rehearsing = False
        super().__init__(job, standby_spec, mailroom, reads)
        self.is_standing_by = True
        for module, name in _TRACKERS.items():  # Two processes must not have one tracker run.
            self._wait_at(module, name)
        if (
            standby_spec.assignment.cuda
        ):  # The context and NCCL's rings are made at their first use.
            self.group.broadcast([torch.zeros(1, device=self.group.device)])
        if standby_spec.depth is Depth.GROUP:
            self.await_run("before train")

    def will_rehearse(self) -> bool:
        can = (
            self.is_standing_by
            and self._depth is Depth.REHEARSAL
            and self._warmup_batch is not None
        )
        self._is_rehearsing = not self.group.sum(not can)
        self._reads.stop()
        return self._is_rehearsing

    def await_run(self, where: str) -> None:
        if not self.is_standing_by:
            return
        self._warmup_batch, self._is_rehearsing = None, False
        gc.collect()
        torch.cuda.empty_cache()
        parent = self._mailroom.parent
        parent.tell(Waiting(where))
        while not (parent.unread or parent.channel.ended):
            parent.unread.extend(parent.channel.receive(block=True))
        if not (parent.unread and isinstance(rank_spec := parent.unread.popleft(), RankSpec)):
            os._exit(0)
        self.is_standing_by, self.meeting_s = False, 0.0
        self.seconds.clear()
        self._warned.clear()
        self.take_up(rank_spec.assignment, *self._memories_of(rank_spec))
        self._join(rank_spec)
        while self._held:
            self.report(self._held.pop(0))

    def abandon_rehearsal(self, error: BaseException) -> None:
        self._mailroom.parent.tell(describe(error, Phase(self.heartbeat.phase)))
        os._exit(1)

    def await_step(self, step: int) -> Work:
        if self.is_standing_by and self._warmup_batch:
            return Work(self._warmup_batch.units, self._warmup_batch.shape)
        return super().await_step(step)

    def microbatch(self, unit: Unit, number: int) -> StagedBatch:
        if not self.is_standing_by:
            return super().microbatch(unit, number)
        if self.job._collates_ahead(unit.source):
            return self.stager.collate_as_a_collator(unit, self.collate_seed("rehearsal"))
        return self.stager.stage(unit)

    def report(self, message: object) -> None:
        if not self.is_standing_by:
            super().report(message)
        elif not self._is_rehearsing:
            self._held.append(message)

    def before_update(self) -> None:
        if not self.is_standing_by:
            super().before_update()

    def meter(self, force: bool = False) -> None:
        if not self.is_standing_by:
            super().meter(force)

    def _wait_at(self, module: str, name: str) -> None:
        @wrapt.decorator
        def waiting(function: Any, owner: object, args: Any, kwargs: Any) -> Any:
            if self._is_rehearsing:
                self.abandon_rehearsal(JobError(f"its rehearsal called {module}.{name}"))
            self.await_run(f"at {module}.{name}")
            return function(*args, **kwargs)

        wrapt.register_post_import_hook(
            lambda found: setattr(found, name, waiting(getattr(found, name))), module
        )
