"""A supervisor of plain actors. It runs in a process of its own, so it needs no thread."""

import asyncio
import functools
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self, get_args

import attrs

from tenure.actors.runtime.actor import Actor, Introduce
from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.child import ActorType, Child
from tenure.actors.runtime.descriptors import Descriptor, open_descriptors, pipe
from tenure.actors.runtime.errors import ActorDied
from tenure.actors.runtime.link import Link
from tenure.actors.runtime.port import Port
from tenure.actors.runtime.ref import Address, Inquire, Locate, Ref
from tenure.actors.runtime.restart import (
    BackOff,
    Command,
    Exited,
    GiveUp,
    RestartPolicy,
    Start,
    Stop,
    Strategy,
)
from tenure.actors.runtime.spawner import Spawner
from tenure.actors.runtime.startup import GROUP_SIGNALS


@attrs.frozen
class ActorSpec:
    """How to start one actor: `actor(*args, **kwargs)`, in a process of its own."""

    name: str
    actor: type[Actor]
    args: Sequence[object] = attrs.field(default=(), kw_only=True)
    kwargs: Mapping[str, object] = attrs.field(factory=dict, kw_only=True)
    hang_timeout: float | None = attrs.field(default=None, kw_only=True)
    """Seconds that one message may take before the actor counts as hung and is killed."""
    stop_timeout: float = attrs.field(default=5.0, kw_only=True)
    """Seconds between asking it to stop and killing it."""


@attrs.frozen
class _Settle:
    """Answered when nothing is starting, with the reason for having given up, if any."""


@attrs.frozen
class _Close:
    pass


class Supervisor:
    """Starts actors in order on entering a `with` block, and stops them in reverse on leaving it.

    After more than `max_restarts` deaths in `within` seconds it stops them all and gives up.
    The first restart is immediate; the pause before later ones starts at `backoff` and doubles.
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
        self._policy = RestartPolicy(names, strategy, max_restarts, within, backoff)
        self._refs: dict[str, Ref] = {}

    def __enter__(self) -> Self:
        near, far = pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._supervise, args=(near, far, os.getpid()), name="supervisor"
        )
        self._process.start()
        far.close()
        self._link = Link("the supervisor", Channel(near), (Locate, Inquire, _Settle, _Close))
        self._refs = {name: Ref(name, self._link) for name in self._specs}
        try:
            if reason := self._link.ask(_Settle(), None):
                raise ActorDied(reason)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._link.tell(_Close())
        self._process.join()
        self._process.close()
        self._link.channel.close()
        for ref in self._refs.values():
            ref._close()

    def ref(self, name: str) -> Ref:
        if name not in self._refs:
            raise KeyError(f"no actor {name!r} is running; there are {list(self._refs)}")
        return self._refs[name]

    def _supervise(self, near: Descriptor, far: Descriptor, owner: int) -> None:
        near.close()
        for number in GROUP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        inherited = open_descriptors() - {far.fileno()}
        asyncio.run(_Tree(self._specs, self._policy, inherited).run(far, owner))


@attrs.frozen
class _FixedPatience:
    seconds: float | None

    def limit_s(self, clock: int) -> float:
        return math.inf if self.seconds is None else self.seconds

    def observe(self, clock: int, took_s: float) -> None:
        pass


class _Tree:
    """Carries out the restart policy's commands, one at a time."""

    def __init__(
        self, specs: dict[str, ActorSpec], policy: RestartPolicy, inherited: frozenset[int]
    ) -> None:
        self._specs = specs
        self._policy = policy
        self._inherited = inherited
        self._lives: dict[str, dict[int, Child]] = {name: {} for name in specs}
        self._up: dict[str, int] = {}
        self._deaths: asyncio.Queue[Exited] = asyncio.Queue()
        self._changed = asyncio.Event()
        self._busy = True
        self._given_up = ""

    async def run(self, end: Descriptor, owner: int) -> None:
        self._spawner = Spawner(self._inherited)
        closing = asyncio.Event()

        def on_message(message: object) -> object:
            if not isinstance(message, _Close):
                return self._serve(message, True)
            closing.set()
            return None

        Port("the owner", Channel(end), on_message, closing.set)
        restarts = self._spawner.background(self._restart())
        closed = self._spawner.background(closing.wait())
        while not closed.done() and os.getppid() == owner:  # The owner's forks hide end of file.
            await asyncio.wait([closed], timeout=1)
        restarts.cancel()
        if os.getppid() == owner:
            await self._carry_out(self._policy.stop_all())
        await self._spawner.close()

    async def _restart(self) -> None:
        await self._carry_out(self._policy.starts())
        while True:
            self._busy = not self._deaths.empty()
            self._announce()
            await self._carry_out(self._policy.on_exit(await self._deaths.get()))

    async def _carry_out(self, commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, Stop):
                self._up.pop(command.name, None)
        for command in commands:
            match command:
                case Stop(name):
                    await self._latest(name).stop(self._specs[name].stop_timeout)
                case BackOff(delay_s):
                    await asyncio.sleep(delay_s)
                case Start(name):
                    if not await self._start(self._specs[name]):
                        return  # Its death is in the queue, and will start the rest.
                case GiveUp(name):
                    cause = await self._cause(self._latest(name))
                    self._given_up = f"the supervisor gave up: {name} died too often, last {cause}"

    async def _start(self, spec: ActorSpec) -> bool:
        lives = self._lives[spec.name]
        incarnation = max(lives, default=0) + 1
        factory = functools.partial(spec.actor, *spec.args, **spec.kwargs)
        child = lives[incarnation] = self._spawner.spawn(spec.name, factory=factory)
        lives.pop(incarnation - 16, None)
        child.patience = _FixedPatience(spec.hang_timeout)
        child.begin(ActorType("", (), (Locate, Inquire)), lambda ask: self._serve(ask, False))
        child.exited.add_done_callback(lambda _: self._on_exit(spec.name, incarnation))
        self._policy.on_spawn(spec.name, incarnation)
        if await asyncio.shield(child.started) and child.alive:
            self._up[spec.name] = incarnation
            self._announce()
            return True
        await child.wait()
        return False

    def _on_exit(self, name: str, incarnation: int) -> None:
        if self._up.get(name) == incarnation:
            del self._up[name]
        self._busy = True
        self._deaths.put_nowait(Exited(name, incarnation, time.monotonic()))

    async def _serve(self, message: Any, from_owner: bool) -> object:
        match message:
            case Locate(name):
                if name not in self._specs:
                    return f"there is no actor {name!r}"
                while name not in self._up and not self._given_up:
                    await self._changed.wait()
                return self._given_up or self._introduce(name)
            case Inquire(name, incarnation):
                child = self._lives[name].get(incarnation)
                cause = await self._cause(child) if child else "long ago"
                # The owner then finds the siblings restarted too. A sibling cannot wait for that.
                while from_owner and (self._busy or self._up.get(name) == incarnation):
                    await self._changed.wait()
                return cause
        while self._busy:
            await self._changed.wait()
        return self._given_up

    def _introduce(self, name: str) -> Address:
        child = self._latest(name)
        near, far = pipe()
        child.tell(Introduce("its caller", far))
        return Address(self._up[name], child.pid or 0, near, self._specs[name].actor.accepts)

    def _latest(self, name: str) -> Child:
        return self._lives[name][max(self._lives[name])]

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    @staticmethod
    async def _cause(child: Child) -> str:
        exit = await child.wait()
        return f"{exit.cause}\n\n{exit.detail}".rstrip()
