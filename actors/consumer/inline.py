"""The loop's backend under `--inline`: it loads each step's samples itself, as a worker would."""

import bdb
import os
from collections.abc import Callable, Generator
from typing import Any

import threadpoolctl
import torch

from ..coordinator.protocol import Agreed, Sums, means
from ..data.datasets import Datasets
from ..data.sample_seeds import SampleSeeder
from ..errors import JobError
from ..job import Job, sample_attempts
from ..ledger.loads import Errand, next_attempt
from ..ledger.protocol import BadSample, Substituted
from ..loop.backend import Backend
from ..loop.batches import Staged, Unit
from ..loop.group import Group
from ..loop.protocol import Assignment, Entered
from ..phases import Phase
from ..runtime.descriptors import Descriptor, shared_memory
from ..runtime.errors import Fault
from ..runtime.vitals import Vitals
from ..schedule import TRAINING, Position, split
from ..slots.handle import RingHandle
from ..slots.ring import Ring
from ..state import snapshot

_SLOT_BYTES = 1 << 16  # Larger samples spill, which is slower and needs no sizing.


class InlineBackend(Backend):
    def __init__(
        self,
        job: Job,
        datasets: Datasets,
        assignment: Assignment,
        saved: Descriptor | None,
        report: Callable[[object], None],
    ) -> None:
        slots = max(job.batch_size, job.evaluation.batch_size if job.evaluation else 0)
        handle = RingHandle(shared_memory("slots"), shared_memory("spill"), slots, _SLOT_BYTES)
        os.ftruncate(handle.memory.fileno(), slots * _SLOT_BYTES)
        vitals, losses = Vitals(), shared_memory("losses")
        group = Group(0, 1, assignment.cuda, None, vitals)
        super().__init__(job, assignment, group, Ring(handle), vitals, saved, losses)
        self._datasets = datasets
        self._report = report
        self._thread_pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
        self._units: dict[int, Unit] = {}
        self._seeder = SampleSeeder()

    def enter(self, entered: Entered) -> None:
        self._report(entered)

    def await_step(self, step: int) -> None:
        self.vitals.phase = Phase.LOADING
        ids = self.assignment.schedule.batches.ids(step)
        self._load(TRAINING, ids)
        self._units = {
            part.start: Unit(TRAINING, part, ((part.start - ids.start, len(part)),))
            for part in split(ids, self.assignment.microbatch)
        }

    def unit(self, first: int) -> Unit:
        return self._units[first]

    def microbatch(self, first: int) -> Staged:
        return self.stager.stage(self._units[first])

    def groups(self, source: str, groups: list[range]) -> Generator[Staged, None, None]:
        for ids in groups:
            self._load(source, ids)
            yield self.stager.stage(Unit(source, ids, ((0, len(ids)),)))

    def finish(self, step: int, evaluation: bool, logged: Sums, stop: bool, left: bool) -> None:
        self.position = Position(step, evaluation or left, stop or left or self.position.stopping)
        self._report(Agreed(self.position, evaluation, means(logged)))

    def report(self, message: object) -> None:
        self._report(message)

    def write_snapshot(self, memory: Descriptor) -> None:
        buffer = snapshot.Buffer(memory)
        buffer.write(self.kept.capture())
        buffer.release()
        if self.kept.proof.is_due(buffer):
            self.kept.proof.check(buffer)

    def _load(self, source: str, ids: range) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a worker, since it can change a sum's rounding.
        try:
            write = None
            with self._thread_pools.limit(limits=1):
                for slot, sample_id in enumerate(ids):
                    sample = self._sample(Errand(source, sample_id, 1, slot))
                    write = write or self.stager.ring.writer(source, sample)
                    write(slot, sample_id, sample)
        finally:
            torch.set_num_threads(threads)

    def _sample(self, errand: Errand) -> Any:
        source, sample_id, policy = errand.source, errand.first, self.assignment.policy
        while True:
            index, seed = next(self._datasets.look_up(source, sample_id, 1, errand.substitute))
            self._seeder.seed(seed)
            try:
                sample = self._datasets.fetcher(source)(sample_id, index, seed)
            except (JobError, bdb.BdbQuit):
                raise
            except Exception as error:
                error.add_note(f"while loading sample {sample_id} (dataset index {index})")
                fault = Fault.of(error)
                failure = BadSample(source, sample_id, index, fault.summary, fault.traceback)
                rules = sample_attempts(policy), policy.on_bad_sample == "substitute"
                if (following := next_attempt(errand, failure, *rules)) is None:
                    raise
                errand = following
            else:
                if errand.substitute and errand.original:
                    self._report(Substituted(errand.original, index))
                return sample
