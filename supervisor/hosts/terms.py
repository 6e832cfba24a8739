"""A term whose ranks are on several hosts.

Each follower starts and ends its own consumers, and passes on what becomes of them. The leader's
term decides from that exactly as it does from its own.
"""

import asyncio
from typing import Any

import attrs

from ...actors.consumer.protocol import Halted, Returned
from ...actors.coordinator.protocol import Form
from ...actors.errors import JobError
from ...actors.hosts.protocol import Meeting
from ...actors.loop.protocol import Entered
from ...actors.runtime.child import Child
from ...actors.schedule import Position
from ..recovery import Failure, HostLost, Sighting
from ..term import Term
from .freight import Freight
from .letters import Blamed, Concluded, Convene, Dissolve, Done, Heard, Look, Sighted, Suspected
from .post import LEADER, Post
from .roster import Roster


class LeadingTerm(Term):
    def __init__(self, roster: Roster, freight: Freight, *fields: Any) -> None:
        super().__init__(*fields)
        self._roster = roster
        self._freight = freight
        self._hosts = roster.everyone()
        self._starved: Failure | None = None

    async def run(self, ledger: Child) -> Failure | Halted | Returned:
        ending = await super().run(ledger)
        failure = ending if isinstance(ending, Failure) else None
        self._roster.tell(Concluded(self.number, failure), self._hosts)
        return ending

    def on_letter(self, letter: Heard | Blamed | Suspected) -> None:
        match letter:
            case Heard(_, rank, entered, returned):
                self.hear(rank, entered or returned or Halted())
            case Blamed(_, failure, starved) if starved:
                self._starved = failure
                self.context.notify()
            case Blamed(_, failure):
                self.fail(failure)
            case Suspected(_, rank, cause, clock):
                self.suspect(rank, cause, clock)

    def on_lost(self, lost: HostLost) -> None:
        """Whatever else seemed to fail was waiting for that host."""
        self._failures.insert(0, Failure.of(lost))

    async def sight(self, clock: int) -> list[Sighting]:
        others = self._roster.ask_those_left(self._hosts, Look(self.number, clock), Sighted)
        own, answers = await asyncio.gather(super().sight(clock), others)
        return [*own, *(each for answer in answers for each in answer.sightings)]

    def _convene(self, coordinator: Child, form: Form) -> None:
        envoy = self._roster.post.attach(self.number, *(host.inbox for host in self._hosts))
        coordinator.tell(attrs.evolve(form, envoy=envoy))
        order = Convene(self.number, self.assignment.highest_step, self.halt_on_entry)
        self._roster.tell(order, self._hosts)

    def _rendezvous(self) -> Meeting:
        return self._roster.meeting(f"term-{self.number}")

    def _acknowledge(self, position: Position) -> None:
        self.context.nursery.background(self._acknowledge_everywhere(position))

    async def _acknowledge_everywhere(self, position: Position) -> None:
        try:
            await self._freight.level()
        except JobError as error:
            return self.fail(Failure.of(error))
        if not self._over:
            self._carried_s = self._freight.took_s
            super()._acknowledge(position)

    def _data_failure(self) -> Failure | None:
        return super()._data_failure() or self._starved

    async def _stop_consumers(self, returned: bool) -> None:
        others = self._roster.ask_those_left(self._hosts, Dissolve(self.number, returned), Done)
        await asyncio.gather(others, super()._stop_consumers(returned))


class FollowingTerm(Term):
    def __init__(self, post: Post, meeting: Meeting, node: int, *fields: Any) -> None:
        super().__init__(*fields)
        self._post = post
        self._meeting = meeting
        self._node = node
        self._order: Dissolve | None = None
        self._conclusion: Concluded | None = None
        self._dissolved = self._told_starved = self._told_deaths = False

    async def run(self, ledger: Child) -> Failure | Halted | Returned:
        await self._form(ledger)
        await self.context.until(lambda: self._is_decided(ledger))
        returned = bool(self._order and self._order.returned)
        await self._stop_consumers(returned)
        self._dissolved = True
        self.context.notify()
        await self.context.until(lambda: self._conclusion)
        failure = self._conclusion.failure if self._conclusion else None
        return failure or (Returned({}) if returned else Halted())

    async def dissolve(self, order: Dissolve) -> None:
        self._order = order
        self.context.notify()
        await self.context.until(lambda: self._dissolved)

    def conclude(self, conclusion: Concluded) -> None:
        self._conclusion = self._conclusion or conclusion
        self.context.notify()

    def fail(self, failure: Failure) -> None:
        self._tell(Blamed(self.number, self._named(failure)))

    def hear(self, rank: int, news: Entered | Halted | Returned) -> None:
        if isinstance(news, Entered):
            self._tell(Heard(self.number, rank, entered=news))
            self._entries[rank] = news
            self.entered = len(self._entries) == len(self.assignment.own_ranks)
            if self.entered:
                self.listener.on_entered(self, news)
        else:
            returned = news if isinstance(news, Returned) else None
            self._tell(Heard(self.number, rank, returned=returned))

    def suspect(self, rank: int, cause: str, clock: int) -> None:
        self._tell(Suspected(self.number, rank, cause, clock))

    def _convene(self, coordinator: Child, form: Form) -> None:
        envoy = self._post.attach(self.number, LEADER)
        coordinator.tell(attrs.evolve(form, envoy=envoy, relays=True))

    def _rendezvous(self) -> Meeting:
        return self._meeting

    def _is_decided(self, ledger: Child) -> bool:
        if not self._told_deaths:
            for failure in self._deaths(ledger):
                self._told_deaths = True
                self.fail(failure)
        if not self._told_starved and (starved := self._data_failure()):
            self._told_starved = True
            self._tell(Blamed(self.number, self._named(starved), starved=True))
        return bool(self._order or self._conclusion)

    def _named(self, failure: Failure) -> Failure:
        """A rank's number names its host too. No other actor's name does."""
        if failure.kind == "data":
            return attrs.evolve(failure, cause=f"host {self._node}: {failure.cause}")
        if failure.rank is None:
            return attrs.evolve(failure, actor=f"{failure.actor} of host {self._node}")
        return failure

    def _tell(self, letter: object) -> None:
        if not self._conclusion:
            self._post.tell(letter, LEADER)
