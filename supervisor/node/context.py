"""This module has the `Context`, which every part of one host's supervisor is given."""

import asyncio
from collections.abc import Callable

import attrs

from tenure.actors.runtime.child import ActorType, Child, Exit
from tenure.actors.runtime.port import Handler
from tenure.actors.runtime.spawner import Spawner
from tenure.actors.shell.protocol import SHELL, Execute, Executed
from tenure.supervisor.node.gpu_claim import GpuClaim
from tenure.supervisor.node.templates import Templates
from tenure.supervisor.node.waits import Waits
from tenure.supervisor.records.feeding import DataEvents
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.journal import Journal

_RETIRING_S = 5.0  # How long an actor that is replaced has to flush its files.


@attrs.define
class ActorRecord:
    """An `ActorRecord` follows one named actor, such as `loader-3`, through its incarnations.

    The status lists a host's actors from these records.
    """

    name: str
    role: str
    child: Child | None = None
    """The latest incarnation, which may be dead."""
    incarnations: int = 0
    restarts: int = 0
    last_exit: Exit | None = None
    parked: bool = False
    """It is a worker that stays alive but is given nothing to load."""
    is_retiring: bool = False
    """The latest incarnation has asked to be replaced, which is no failure and no restart."""

    def add_incarnation(self, child: Child) -> Child:
        """Records a new incarnation, and returns it."""
        if self.incarnations and not self.is_retiring:
            self.restarts += 1
        self.is_retiring = False
        self.incarnations += 1
        self.child = child
        child.exited.add_done_callback(self._on_exit)
        return child

    def retire(self, spawner: Spawner) -> None:
        """Ends the latest incarnation in good order, so that whatever keeps it starts another."""
        if self.running:
            self.is_retiring = True
            spawner.background(self.running.stop(_RETIRING_S))

    @property
    def running(self) -> Child | None:
        """The latest incarnation, if it is alive."""
        return self.child if self.child and self.child.alive else None

    def _on_exit(self, exited: "asyncio.Future[Exit]") -> None:
        self.last_exit = exited.result()


class Context:
    """A `Context` holds what the parts of a supervisor share: its records and its processes.

    It is also their one condition variable. Code that waits for some state calls `until`, and code
    that changes such state calls `notify`. All of it runs on one event loop, so there are no locks.
    """

    def __init__(self, folder: RunFolder, journal: Journal, gpus: GpuClaim) -> None:
        self.folder = folder
        self.journal = journal
        self.gpus = gpus
        self.feeding = DataEvents(journal)
        self.spawner = Spawner()
        self.waits = Waits(self.spawner, journal)
        self.templates = Templates(self.spawner, journal, self.waits)
        self.records: dict[str, ActorRecord] = {}
        self._waiters: list[asyncio.Future[None]] = []

    def record(self, role: str, number: int | None = None) -> ActorRecord:
        """Returns the record of the actor named `role` or `role-number`, and makes it if new."""
        name = role if number is None else f"{role}-{number}"
        return self.records.setdefault(name, ActorRecord(name, role))

    def forget_records(self, role: str) -> None:
        """Drops the records of a role, so that its next processes do not count as restarts."""
        self.records = {
            name: record for name, record in self.records.items() if record.role != role
        }

    def fork_actor(
        self, record: ActorRecord, actor_type: ActorType, handler: Handler, *args: object
    ) -> Child:
        """Starts an actor that needs neither torch nor the user's code, as a fork of this process.

        It therefore starts at once, whatever has become of the templates.
        """
        child = self.spawner.spawn(record.name, sinks=self.journal.sinks(record.name))
        record.add_incarnation(child)
        child.begin(actor_type, handler, *args)
        child.exited.add_done_callback(self.notify)
        return child

    async def execute(self, role: str, command: Execute, timeout_s: float) -> Executed:
        """Runs a command in a shell actor, and then kills whatever it has left running.

        Raises `AskTimeout` if it takes too long, and another `ActorError` if it cannot be run.
        """
        shell = self.fork_actor(self.record(role), SHELL, lambda message: None)
        try:
            answer: Executed = await shell.ask(command, timeout_s)
        finally:
            shell.kill()
        return answer

    def notify(self, *_: object) -> None:
        """Has every `until` test its condition again. It can serve as a future's callback."""
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Waits until the condition is true after some `notify`. Returns False on a timeout."""
        try:
            async with asyncio.timeout(timeout_s):
                while not condition():
                    waiter = asyncio.get_running_loop().create_future()
                    self._waiters.append(waiter)
                    await waiter
        except TimeoutError:
            return False
        return True
