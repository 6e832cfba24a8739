"""The generations that a host has imported: the one that is adopted, and the one that runs."""

import asyncio
import uuid

import attrs

from tenure.job.errors import JobError
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.past import revive
from tenure.supervisor.node.protocol import Stage
from tenure.supervisor.node.staging import Candidate, Deployment, prepare


class Codebook:
    def __init__(self, context: Context, first: Deployment) -> None:
        self.adopted = self.current = Candidate(uuid.uuid4().hex, first)
        self._context = context
        self._by_tag = {self.adopted.tag: self.adopted}
        self._staging: asyncio.Future[Candidate] | None = None

    @property
    def is_on_trial(self) -> bool:
        return self.current is not self.adopted and not self.current.is_past

    def __contains__(self, tag: str) -> bool:
        return tag in self._by_tag

    def __getitem__(self, tag: str) -> Candidate:
        if tag not in self._by_tag:
            raise JobError("it was started again after the new code had been imported")
        return self._by_tag[tag]

    def stage(self, order: Stage, slots: int) -> "asyncio.Future[Candidate]":
        """Imports what the order names, unless that has been done. `keep` cancels the import."""
        self._staging = asyncio.ensure_future(self._stage(order, slots))
        return self._staging

    def switch(self, tag: str, microbatch: int | None) -> None:
        """Makes it the code that the next attempt runs."""
        candidate = self[tag]
        if candidate.rows is None:
            candidate.rows = dict(self.current.rows or {})
        plan = attrs.evolve(candidate.deployment.plan, microbatch=microbatch)
        candidate.deployment = attrs.evolve(candidate.deployment, plan=plan)
        self.current = candidate

    def keep(self, tag: str) -> None:
        self.switch(tag, self[tag].deployment.plan.microbatch)
        self.adopted, self._by_tag = self.current, {tag: self.current}
        if self._staging:
            self._staging.cancel()
        deployment = self.adopted.deployment
        self._context.templates.retire(keep={deployment.generation, deployment.data_generation})

    async def _stage(self, order: Stage, slots: int) -> Candidate:
        if order.past:
            now = self.adopted.deployment
            self._by_tag[order.tag] = await revive(self._context, now, order.tag, order.past)
        elif order.tag not in self._by_tag:
            old, wish = self.adopted.deployment, order.wish
            new = await prepare(self._context, old, order, wish, slots) if wish else None
            self._by_tag[order.tag] = new or Candidate(order.tag, old)
        return self._by_tag[order.tag]
