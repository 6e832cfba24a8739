"""The loop's backend under `--inline`: the ledger and one worker in the loop's own thread."""

import os
from collections import deque
from collections.abc import Callable, Generator

import threadpoolctl
import torch

from ..coordinator.protocol import Agreed, Sums, means
from ..cursor import Bookmark, Shape
from ..data.datasets import Datasets
from ..job import Job
from ..ledger import protocol as ledger
from ..ledger.machine import Ledger, Rules
from ..loader.filling import Filler
from ..loader.reading import Reading
from ..loop.backend import Backend
from ..loop.batches import Staged
from ..loop.group import Group
from ..loop.protocol import Assignment, Entered, RowKey
from ..loop.work import Work, group_in, share_in
from ..phases import Phase
from ..runtime.descriptors import Descriptor, shared_memory
from ..runtime.vitals import Vitals
from ..schedule import TRAINING, Portion
from ..slots.handle import RingHandle, Unit
from ..slots.ring import Ring
from ..state import snapshot
from ..state.parts import Parts

_SLOT_BYTES = 1 << 16  # Larger samples spill, which is slower and needs no sizing.


class InlineBackend(Backend):
    def __init__(
        self,
        job: Job,
        datasets: Datasets,
        assignment: Assignment,
        rules: Rules,
        saved: Parts | None,
        report: Callable[[object], None],
        find: Callable[[Bookmark], Bookmark | None],
    ) -> None:
        memories = shared_memory("slots"), shared_memory("spill")
        os.ftruncate(memories[0].fileno(), rules.slots * _SLOT_BYTES)
        ring = Ring(RingHandle(*memories, rules.slots, _SLOT_BYTES))
        vitals, losses = Vitals(), shared_memory("losses")
        group = Group(0, 1, assignment.cuda, None, vitals)
        super().__init__(job, assignment, group, ring, vitals, saved, losses)
        self._report = report
        self._thread_pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
        whole = Portion(rules.batch_size, 0, rules.batch_size)
        self._filler = Filler(Reading(datasets, Vitals()), ring, whole, report, find)
        self._errors: dict[ledger.BadSample, BaseException] = {}
        self._filler.on_error = self._errors.__setitem__
        self._ledger = Ledger(rules)
        self._loads: deque[ledger.Load | ledger.Advance] = deque()
        self._answer: ledger.Grant | ledger.Stuck | None = None
        self._shape: Shape | None = None
        if datasets.bundles:
            datasets.bundles.begin_at(self.position.cursor)
        self._tell(ledger.Hired(0), ledger.Parked(0, False))
        self._rewind()

    def enter(self, entered: Entered) -> None:
        self._report(entered)

    def await_step(self, step: int) -> Work:
        self.vitals.phase = Phase.LOADING
        ids, epoch = self.assignment.schedule.batches.ids(step), self.position.cursor.epoch
        grant = self._read(TRAINING, ids, epoch * self.assignment.is_streamed)
        work = share_in(grant, self.stager.ring, self.assignment)
        self._shape = work.shape and Shape.of([work.shape])
        return Work(work.units, self._shape)

    def microbatch(self, unit: Unit, number: int) -> Staged:
        return self._stage(unit, "microbatch", unit.first, number)

    def groups(self, source: str, groups: dict[RowKey, range]) -> Generator[Staged, None, None]:
        for key, ids in groups.items():
            grant = self._read(source, ids, self.position.step)
            try:
                staged = self._stage(
                    group_in(grant, self.stager.ring, self.assignment), "group", *key
                )
            finally:
                self._tell(ledger.Released(self._ledger.term, 0, source, ids.start, len(ids)))
            yield staged

    def finish(self, step: int, evaluation: bool, logged: Sums, stop: bool, left: bool) -> None:
        shape, term = None if evaluation else self._shape, self._ledger.term
        position = self.position = self.position.after(step, evaluation, stop, left, shape)
        if not evaluation:
            self._tell(ledger.Committed(term, step, self.assignment.schedule.is_last(position)))
        horizon = self.assignment.schedule.horizon(position)
        self._tell(ledger.Covered(term, step, horizon, position.cursor.epoch))
        news = (shape.samples, shape.bookmarks) if shape else (None, ())
        self._report(Agreed(position, evaluation, means(logged), *news))

    def report(self, message: object) -> None:
        self._report(message)

    def write_snapshot(self, memory: Descriptor) -> None:
        buffer = snapshot.Buffer(memory)
        buffer.write(self.kept.capture())
        buffer.release()
        self.check_written(buffer)
        if self.kept.proof.is_due(buffer):
            self.kept.proof.check(buffer)

    def _stage(self, unit: Unit, *purpose: int | str) -> Staged:
        if unit.size and self.job._collates_ahead(unit.source):
            return self.stager.collate_as_a_collator(unit, self.collate_seed(*purpose))
        return self.stager.stage(unit)

    def _rewind(self) -> None:
        position, schedule = self.position, self.assignment.schedule
        limits = schedule.horizon(position), schedule.end_step, position.cursor.epoch
        self._tell(ledger.Rewound(self._ledger.term + 1, position.step, *limits))

    def _read(self, source: str, ids: range, phase: int) -> ledger.Grant:
        """Loads are carried out only here, so a debugger meets each sample in its own step."""
        self._answer = self._answer if isinstance(self._answer, ledger.Stuck) else None
        self._tell(ledger.Read(self._ledger.term, 0, source, ids.start, len(ids), phase))
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a worker, since it can change a sum's rounding.
        try:
            with self._thread_pools.limit(limits=1):
                while (answer := self._answer) is None:
                    self._tell(self._filler.serve(self._loads.popleft()))
        finally:
            torch.set_num_threads(threads)
        if isinstance(answer, ledger.Grant):
            return answer
        self._answer = None
        self._rewind()  # `evaluate` may catch the error, and read again.
        error = self._errors[answer.sample]
        error.add_note(f"while loading {answer.sample.describe(self.assignment.has_bundles)}")
        raise error

    def _tell(self, *events: ledger.Event) -> None:
        for command in (each for event in events for each in self._ledger.handle(event)):
            if isinstance(command, ledger.Load | ledger.Advance):
                self._loads.append(command)
            elif isinstance(command, ledger.Grant | ledger.Stuck):
                self._answer = self._answer or command
            else:
                self._report(command)
