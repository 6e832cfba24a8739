"""This module has the public `Supervisor`, which keeps a fixed list of plain actors alive.

The supervision runs in a forked process, so the user's program needs neither a thread nor an event
loop. That program is called the *owner* here. The owner and the actors ask the supervising process
only where an actor is and how it died; their messages to each other go over pipes of their own.
"""

import asyncio
import functools
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, get_args

import attrs

from tenure.actors.runtime.actor import Actor, Introduce
from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.child import ActorType, Child
from tenure.actors.runtime.descriptors import Descriptor, open_descriptors, pipe
from tenure.actors.runtime.errors import ActorDied
from tenure.actors.runtime.keep_alive import Died, keep_alive
from tenure.actors.runtime.link import Link
from tenure.actors.runtime.port import Port
from tenure.actors.runtime.ref import Address, ExplainExit, Locate, Ref
from tenure.actors.runtime.restart import RestartPolicy, Siblings, Strategy, backoff_s
from tenure.actors.runtime.spawner import Spawner
from tenure.actors.runtime.startup import GROUP_SIGNALS

_REMEMBERED_INCARNATIONS = 16  # For each actor, so that a `Ref` can ask late how one has died.


@attrs.frozen
class ActorSpec:
    """An `ActorSpec` tells a `Supervisor` how to start and stop one actor.

    Each start calls `actor(*args, **kwargs)` in a new process. That process is a fork, so the
    arguments need not be picklable, and every incarnation finds them as they were when the
    supervisor's `with` block began.

    Attributes:
        name: What `Supervisor.ref` and `Actor.ref` call the actor. It must be unique.
        actor: The subclass of `Actor`.
        args: The positional arguments of its `__init__`.
        kwargs: The keyword arguments of its `__init__`.
        hang_timeout: The seconds that one message may take. After that the actor's stack is
            recorded, and it is killed and restarted. None sets no limit.
        stop_timeout: The seconds between asking the actor to stop and killing it.
    """

    name: str
    actor: type[Actor]
    args: Sequence[object] = attrs.field(default=(), kw_only=True)
    kwargs: Mapping[str, object] = attrs.field(factory=dict, kw_only=True)
    hang_timeout: float | None = attrs.field(default=None, kw_only=True)
    stop_timeout: float = attrs.field(default=5.0, kw_only=True)


@attrs.frozen
class _AwaitStarts:
    """The owner asks this. Once nothing is starting, it hears why the supervisor gave up, or ""."""


@attrs.frozen
class _StopAll:
    """The owner has left the `with` block. The supervising process stops the actors, and exits."""


class Supervisor:
    """A `Supervisor` runs actors for the length of a `with` block, and restarts those that die.

    Entering the block starts the actors in order, each after the `__init__` of the one before has
    returned. Leaving it stops them in reverse order. They also end if your process is killed.

    ```python
    with tenure.Supervisor([tenure.ActorSpec("counter", Counter, args=(10,))]) as supervisor:
        counter = supervisor.ref("counter")
        counter.tell(Add(1))
        assert counter.ask(Add(2), timeout=1) == 13
    ```

    The supervisor is a fork of your process, so define message classes before the block.

    Args:
        actors: The actors, in the order in which they start.
        strategy: Which other actors restart with one that has died: none for `"one_for_one"`,
            all for `"one_for_all"`, and the later ones for `"rest_for_one"`.
        max_restarts: How many deaths are tolerated in `within` seconds, over all actors. After
            one more the supervisor stops them all, and every `Ref` raises `ActorDied`.
        within: The seconds for which a death counts against `max_restarts`.
        backoff: The pause in seconds before the second restart in that time. The first is
            immediate, and later pauses double, up to five seconds.

    Raises:
        ValueError: Two actors share a name, the strategy is unknown, or a number is negative.
        ActorDied: On entering the block, if the actors cannot be started within the budget.
    """

    def __init__(
        self,
        actors: Sequence[ActorSpec],
        *,
        strategy: Strategy = "one_for_one",
        max_restarts: int = 3,
        within: float = 60.0,
        backoff: float = 0.05,
    ) -> None:
        names = [spec.name for spec in actors]
        if len(set(names)) != len(names):
            raise ValueError(f"each actor needs a name of its own, but these are {names}")
        if strategy not in get_args(Strategy):
            raise ValueError(f"strategy must be one of {get_args(Strategy)}, not {strategy!r}")
        if min(max_restarts, within, backoff) < 0:
            raise ValueError("max_restarts, within and backoff cannot be negative")
        self._specs = {spec.name: spec for spec in actors}
        self._siblings = Siblings(names, strategy)
        self._policy = RestartPolicy(
            pause_s=functools.partial(backoff_s, first_s=backoff),
            max_restarts=max_restarts,
            within_s=within,
        )
        self._refs: dict[str, Ref] = {}

    def __enter__(self) -> Self:
        near, far = pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._supervise, args=(near, far, os.getpid()), name="supervisor"
        )
        self._process.start()
        far.close()
        accepts = (Locate, ExplainExit, _AwaitStarts, _StopAll)
        self._link = Link("the supervisor", Channel(near), accepts)
        self._refs = {name: Ref(name, self._link) for name in self._specs}
        try:
            if reason := self._link.ask(_AwaitStarts(), None):
                raise ActorDied(reason)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._link.tell(_StopAll())
        self._process.join()
        self._process.close()
        self._link.channel.close()
        for ref in self._refs.values():
            ref._close()

    def ref(self, name: str) -> Ref:
        """Returns the `Ref` of the actor with this name. Use it inside the `with` block.

        Raises:
            KeyError: There is no such actor, or the block has not been entered.
        """
        if name not in self._refs:
            raise KeyError(f"no actor {name!r} is running; there are {list(self._refs)}")
        return self._refs[name]

    def _supervise(self, near: Descriptor, far: Descriptor, owner_pid: int) -> None:
        """Runs in the supervising process, until the owner leaves the block or dies."""
        near.close()
        for number in GROUP_SIGNALS:  # The owner decides what Ctrl-C means.
            signal.signal(number, signal.SIG_IGN)
        inherited = open_descriptors() - {far.fileno()}
        tree = _Tree(self._specs, self._siblings, self._policy, inherited)
        asyncio.run(tree.run(far, owner_pid))


@attrs.frozen
class _FixedHangLimit:
    """Gives every message the same time, which is an `ActorSpec`'s `hang_timeout`."""

    seconds: float | None

    def limit_s(self, clock: int) -> float:
        return math.inf if self.seconds is None else self.seconds

    def observe(self, clock: int, took_s: float) -> None:
        """Learns nothing, since the limit is fixed."""


@attrs.frozen
class _Exited:
    """An incarnation has ended, whether it died or was stopped."""

    name: str
    incarnation: int
    at_s: float


class _Tree:
    """A `_Tree` is the supervising process. It starts and stops actors, and answers `Ref`s."""

    def __init__(
        self,
        specs: dict[str, ActorSpec],
        siblings: Siblings,
        policy: RestartPolicy,
        inherited: frozenset[int],
    ) -> None:
        self._specs = specs
        self._siblings = siblings
        self._policy = policy
        self._inherited = inherited
        self._incarnations: dict[str, dict[int, Child]] = {name: {} for name in specs}
        self._reachable: dict[str, int] = {}
        """The incarnation of each actor that has started, and is neither dead nor being stopped."""
        self._exits: asyncio.Queue[_Exited] = asyncio.Queue()
        self._changed = asyncio.Event()
        self._is_restarting = True
        self._gave_up = ""
        """The reason, once the budget is spent."""

    async def run(self, owner_end: Descriptor, owner_pid: int) -> None:
        self._spawner = Spawner(self._inherited)
        closing = asyncio.Event()

        def on_message(message: object) -> object:
            if not isinstance(message, _StopAll):
                return self._answer(message, from_owner=True)
            closing.set()
            return None

        Port("the owner", Channel(owner_end), on_message, closing.set)
        restarts = self._spawner.background(self._keep_all_alive())
        closed = self._spawner.background(closing.wait())
        # The owner's other forks may hold its end of the pipe open, so we look for its death too.
        while not closed.done() and os.getppid() == owner_pid:
            await asyncio.wait([closed], timeout=1)
        restarts.cancel()
        if os.getppid() == owner_pid:
            await self._stop(self._siblings.on_close())
        await self._spawner.close()

    async def _keep_all_alive(self) -> None:
        try:
            await keep_alive(self._run_until_a_death, self._policy)
        except ActorDied as error:
            await self._stop(self._siblings.on_close())
            self._gave_up = str(error)
            self._announce()

    async def _run_until_a_death(self) -> Died:
        """Starts the actors that are not running, and after a death stops those that it affects."""
        for name in self._siblings.to_start():
            if not await self._start(self._specs[name]):
                break  # Its exit is in the queue, and the next round starts the rest.
        while True:
            self._is_restarting = not self._exits.empty()
            self._announce()
            exited = await self._exits.get()
            if self._siblings.is_current(exited.name, exited.incarnation):
                break
        await self._stop(self._siblings.on_death(exited.name))
        cause = await _cause_of_death(self._latest(exited.name))
        reason = f"the supervisor gave up: {exited.name} died too often, last {cause}"
        return Died(ActorDied(reason), exited.at_s)

    async def _start(self, spec: ActorSpec) -> bool:
        """Returns True once the actor's `__init__` has returned, or False once it has died."""
        incarnations = self._incarnations[spec.name]
        incarnation = max(incarnations, default=0) + 1
        factory = functools.partial(spec.actor, *spec.args, **spec.kwargs)
        child = incarnations[incarnation] = self._spawner.spawn(spec.name, factory=factory)
        incarnations.pop(incarnation - _REMEMBERED_INCARNATIONS, None)
        child.hang_limits = _FixedHangLimit(spec.hang_timeout)
        child.begin(
            ActorType(factory="", accepts=(), reports=(Locate, ExplainExit)),
            functools.partial(self._answer, from_owner=False),
        )
        child.exited.add_done_callback(lambda _: self._on_exit(spec.name, incarnation))
        self._siblings.on_spawn(spec.name, incarnation)
        if await asyncio.shield(child.started) and child.alive:
            self._reachable[spec.name] = incarnation
            self._announce()
            return True
        await child.wait()
        return False

    async def _stop(self, names: list[str]) -> None:
        for name in names:  # From here on no `Ref` is led to any of them.
            self._reachable.pop(name, None)
        for name in names:
            await self._latest(name).stop(self._specs[name].stop_timeout)

    def _on_exit(self, name: str, incarnation: int) -> None:
        if self._reachable.get(name) == incarnation:
            del self._reachable[name]
        self._is_restarting = True
        self._exits.put_nowait(_Exited(name, incarnation, time.monotonic()))

    async def _answer(self, message: Any, *, from_owner: bool) -> object:
        match message:
            case Locate(name):
                if name not in self._specs:
                    return f"there is no actor {name!r}"
                await self._until(lambda: name in self._reachable)
                return self._gave_up or self._introduce(name)
            case ExplainExit(name, incarnation):
                child = self._incarnations[name].get(incarnation)
                cause = await _cause_of_death(child) if child else "long ago"
                # The owner hears the cause after the restart, and so finds the siblings restarted
                # too. An actor must not wait for that, since the restart may be waiting for it.
                if from_owner:
                    await self._until(
                        lambda: not self._is_restarting and self._reachable.get(name) != incarnation
                    )
                return cause
            case _:
                await self._until(lambda: not self._is_restarting)
                return self._gave_up

    def _introduce(self, name: str) -> Address:
        """Makes a pipe, gives one end to the actor, and returns the other for its caller."""
        child = self._latest(name)
        near, far = pipe()
        child.tell(Introduce("its caller", far))
        return Address(self._reachable[name], child.pid or 0, near, self._specs[name].actor.accepts)

    def _latest(self, name: str) -> Child:
        incarnations = self._incarnations[name]
        return incarnations[max(incarnations)]

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits until the condition holds, or the supervisor has given up."""
        while not (condition() or self._gave_up):
            await self._changed.wait()

    def _announce(self) -> None:
        """Wakes every `_until`."""
        self._changed.set()
        self._changed = asyncio.Event()


async def _cause_of_death(child: Child) -> str:
    exit = await child.wait()
    return f"{exit.cause}\n\n{exit.detail}".rstrip()
