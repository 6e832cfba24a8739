"""What every part of a supervisor works with."""

import asyncio
from collections.abc import Callable

import attrs

from tenure.actors.runtime.child import ActorType, Child, Exit
from tenure.actors.runtime.port import Handler
from tenure.actors.runtime.spawner import Spawner
from tenure.supervisor.node.templates import Templates
from tenure.supervisor.node.waits import Waits
from tenure.supervisor.records.feeding import Feeding
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.journal import Journal


@attrs.define
class ActorRecord:
    """A place in the supervision tree, which one incarnation after another fills."""

    name: str
    role: str
    child: Child | None = None
    incarnations: int = 0
    restarts: int = 0
    last_exit: Exit | None = None
    parked: bool = False

    def fill(self, child: Child) -> Child:
        self.restarts = self.incarnations
        self.incarnations += 1
        self.child = child
        child.exited.add_done_callback(lambda done: setattr(self, "last_exit", done.result()))
        return child

    @property
    def occupant(self) -> Child | None:
        return self.child if self.child and self.child.alive else None


class Context:
    def __init__(self, folder: RunFolder, journal: Journal) -> None:
        self.folder = folder
        self.journal = journal
        self.feeding = Feeding(journal)
        self.spawner = Spawner()
        self.waits = Waits(self.spawner, journal)
        self.templates = Templates(self.spawner, journal, self.waits)
        self.seats: dict[str, ActorRecord] = {}
        self._waiters: list[asyncio.Future[None]] = []

    def seat(self, role: str, number: int | None = None) -> ActorRecord:
        name = role if number is None else f"{role}-{number}"
        return self.seats.setdefault(name, ActorRecord(name, role))

    def forget_seats(self, role: str) -> None:
        """Their next occupants then do not count as restarts."""
        self.seats = {name: seat for name, seat in self.seats.items() if seat.role != role}

    def start_own(
        self, seat: ActorRecord, actor_type: ActorType, handler: Handler, *args: object
    ) -> Child:
        """Starts an actor that needs neither torch nor the user's code, by forking ourselves."""
        child = seat.fill(self.spawner.spawn(seat.name, sinks=self.journal.sinks(seat.name)))
        child.begin(actor_type, handler, *args)
        child.exited.add_done_callback(self.notify)
        return child

    def notify(self, *_: object) -> None:
        """Something has changed that an `until` may be waiting for."""
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        try:
            async with asyncio.timeout(timeout_s):
                while not condition():
                    self._waiters.append(asyncio.get_running_loop().create_future())
                    await self._waiters[-1]
        except TimeoutError:
            return False
        return True
