"""A rank's side of its collators: one thread for each, which waits for it and fetches the batch."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future

from tenure.actors.collator.protocol import COLLATOR, Collate, CollatorStarted
from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.errors import ActorDied, Fault, RemoteError
from tenure.actors.runtime.link import Link
from tenure.data.slots.handle import Unit
from tenure.job.errors import Refusal, Refused
from tenure.loop.batches import StagedBatch, Stager

_Task = tuple[Collate, Callable[[Unit], None] | None, Future[StagedBatch]]


class Collation:
    def __init__(self, stager: Stager, tries: int) -> None:
        self._stager = stager
        self._tries = tries
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._seats: dict[str, queue.SimpleQueue[CollatorStarted]] = defaultdict(queue.SimpleQueue)

    @property
    def width(self) -> int:
        return len(self._seats)

    def on_started(self, started: CollatorStarted) -> None:
        is_new, arrivals = started.seat not in self._seats, self._seats[started.seat]
        arrivals.put(started)
        if is_new:
            threading.Thread(
                target=self._work, args=(arrivals,), name=started.seat, daemon=True
            ).start()

    def submit(
        self, unit: Unit, seed: int, on_read: Callable[[Unit], None] | None
    ) -> Future[StagedBatch]:
        future: Future[StagedBatch] = Future()
        self._tasks.put((Collate(unit, seed), on_read, future))
        return future

    def _work(self, arrivals: "queue.SimpleQueue[CollatorStarted]") -> None:
        collator = _Seat(arrivals)
        while True:
            order, on_read, future = self._tasks.get()
            if not future.set_running_or_notify_cancel():
                continue
            for _ in range(self._tries):
                if isinstance(answer := collator.ask(order), int):
                    break
            if on_read:
                on_read(order.unit)
            if isinstance(answer, int):
                future.set_result(self._stager.fetch(order.unit, collator.started.output, answer))
            else:
                cause = f"collating {order.unit.describe()} failed {self._tries} times"
                error = Refused(Refusal(f"{cause}: {answer.summary}", answer.traceback))
                future.set_result(StagedBatch(order.unit.size, error=error, is_collated=True))


class _Seat:
    def __init__(self, arrivals: "queue.SimpleQueue[CollatorStarted]") -> None:
        self._arrivals = arrivals
        self._await_collator()

    def ask(self, order: Collate) -> int | Fault:
        while True:
            try:
                answer: int | Fault = self._link.ask(order, None)
                return answer
            except RemoteError as error:
                return Fault(str(error).partition("\n")[0], str(error))
            except ActorDied:
                self._await_collator()
                if self.started.cause:  # Or else it died while it had nothing to do.
                    return Fault(self.started.cause, self.started.detail)

    def _await_collator(self) -> None:
        self.started = self._arrivals.get()
        self._link = Link(self.started.seat, Channel(self.started.end), COLLATOR.accepts)
