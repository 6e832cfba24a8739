"""The slots, the ledger and one worker, all in the caller's own thread."""

import os
from collections import deque
from collections.abc import Callable

import attrs
import threadpoolctl
import torch

from tenure.actors.ledger import protocol as ledger
from tenure.actors.ledger.machine import Ledger
from tenure.actors.runtime.descriptors import shared_memory
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.actors.worker.filling import Filler
from tenure.actors.worker.reading import SampleReader
from tenure.data.datasets import Datasets
from tenure.data.slots.handle import RingHandle
from tenure.data.slots.ring import Ring
from tenure.job.cursor import Bookmark
from tenure.job.schedule import TRAINING, Position
from tenure.loop.protocol import Assignment
from tenure.loop.work import Work, share_in
from tenure.supervisor.plan import Plan

_SLOT_BYTES = 1 << 16  # Larger samples spill, which is slower and needs no sizing.


class LocalPipeline:
    def __init__(
        self,
        datasets: Datasets,
        plan: Plan,
        assignment: Assignment,
        report: Callable[[object], None],
        find: Callable[[Bookmark], Bookmark | None],
    ) -> None:
        portion = plan.portion
        rules = plan.rules(plan.local_sizing(), assignment.position)
        memories = shared_memory("slots"), shared_memory("spill")
        os.ftruncate(memories[0].fileno(), rules.slots * _SLOT_BYTES)
        self.ring = Ring(RingHandle(*memories, rules.slots, _SLOT_BYTES))
        self._assignment, self._position = assignment, assignment.position
        self._portion, self._report = portion, report
        self._thread_pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
        self._filler = Filler(SampleReader(datasets, Heartbeat()), self.ring, portion, report, find)
        self._errors: dict[ledger.BadSample, BaseException] = {}
        self._filler.on_error = self._errors.__setitem__
        self._ledger = Ledger(rules)
        self._loads: deque[ledger.Load | ledger.Advance] = deque()
        self._answer: ledger.Grant | ledger.Stuck | None = None
        datasets.begin_at(self._position.cursor)
        self._tell(ledger.WorkerAdded(0), ledger.Parked(0, False))
        self._rewind()

    def share(self, ids: range) -> Work:
        """These IDs of the next step."""
        epoch = self._assignment.schedule.read_epoch(self._position)
        first = self._portion.place_of(ids.start)
        grant = self.read(TRAINING, range(first, first + len(ids)), epoch)
        return share_in(attrs.evolve(grant, first=ids.start), self.ring, self._assignment)

    def read(self, source: str, ids: range, phase: int) -> ledger.Grant:
        """Loads are carried out only here, so a debugger meets each sample in its own step."""
        self._answer = self._answer if isinstance(self._answer, ledger.Stuck) else None
        self._tell(ledger.Read(self._ledger.attempt, 0, source, ids.start, len(ids), phase))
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
        error.add_note(f"while loading {answer.sample.describe(self._assignment.schedule.kind)}")
        raise error

    def release(self, source: str, ids: range) -> None:
        self._tell(ledger.Released(self._ledger.attempt, 0, source, ids.start, len(ids)))

    def move_to(self, position: Position) -> None:
        schedule, attempt = self._assignment.schedule, self._ledger.attempt
        if position.step > self._position.step:
            self._tell(ledger.Committed(attempt, position.step, schedule.is_last(position)))
        self._position, horizon = position, schedule.horizon(position)
        self._tell(ledger.Covered(attempt, position.step, horizon, position.cursor.epoch))

    def _rewind(self) -> None:
        position, schedule = self._position, self._assignment.schedule
        limits = schedule.horizon(position), schedule.end_step, position.cursor.epoch
        self._tell(ledger.FrontierReset(self._ledger.attempt + 1, position.step, *limits))

    def _tell(self, *events: ledger.Event) -> None:
        for command in (each for event in events for each in self._ledger.handle(event)):
            if isinstance(command, ledger.Load | ledger.Advance):
                self._loads.append(command)
            elif isinstance(command, ledger.Grant | ledger.Stuck):
                self._answer = self._answer or command
            else:
                self._report(command)
