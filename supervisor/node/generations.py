"""Keeps the generations that one host has imported, and knows which is adopted and which runs.

There is more than one only while a replacement or a rewind's replay is under way. `keep` settles
that, and drops all but one.
"""

import asyncio

import attrs

from tenure.job.errors import JobError
from tenure.loop.protocol import RowKey
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.past import import_recorded
from tenure.supervisor.node.protocol import ImportGeneration
from tenure.supervisor.node.replacement import import_replacement
from tenure.supervisor.policy.generation import Generation


class Generations:
    """A host's generations by their ID, each with the evaluation rows that it has finished."""

    def __init__(self, context: Context, first: Generation) -> None:
        self._context = context
        self._by_id = {first.id: first}
        self._adopted_id = self._current_id = first.id
        self._rows: dict[str, dict[RowKey, bytes]] = {first.id: {}}
        self._importing: asyncio.Future[Generation] | None = None

    @property
    def adopted(self) -> Generation:
        """The run's own generation, which no rollback can undo."""
        return self._by_id[self._adopted_id]

    @property
    def current(self) -> Generation:
        """The generation that the present attempt runs, or that the last one ran."""
        return self._by_id[self._current_id]

    @property
    def rows(self) -> dict[RowKey, bytes]:
        """The current generation's finished evaluation rows that no snapshot has passed yet."""
        return self._rows[self._current_id]

    @property
    def is_on_trial(self) -> bool:
        return self._current_id != self._adopted_id and not self.current.is_recorded

    def __contains__(self, generation_id: str) -> bool:
        return generation_id in self._by_id

    def __getitem__(self, generation_id: str) -> Generation:
        if generation_id not in self._by_id:  # The leader puts this host's name before the text.
            raise JobError("it was started again after the new code had been imported")
        return self._by_id[generation_id]

    def stage(self, order: ImportGeneration, slots: int) -> "asyncio.Future[Generation]":
        """Begins to import what the order names, unless that has been done. `keep` cancels it."""
        self._importing = asyncio.ensure_future(self._import(order, slots))
        return self._importing

    def switch(self, generation_id: str, microbatch: int | None, asked_ranks: int = 0) -> None:
        """Makes this the generation that the next attempt runs, split in this way."""
        generation = self[generation_id].with_microbatch(microbatch)
        if asked_ranks and (script := generation.job.code.script):
            job = generation.job
            self._context.gpus.take(job.code, asked_ranks, job.description.gpus)
            generation = generation.with_ranks(asked_ranks)
            job.code = attrs.evolve(job.code, script=script.starting_own_ranks())
        self._by_id[generation_id] = generation
        self._rows.setdefault(generation_id, dict(self.rows) if generation.evaluates_alike else {})
        self._current_id = generation_id

    def keep(self, generation_id: str) -> None:
        """Adopts this generation, and drops every other one along with its templates."""
        self.switch(generation_id, self[generation_id].plan.microbatch)
        kept, self._adopted_id = self.current, generation_id
        self._by_id, self._rows = {generation_id: kept}, {generation_id: self.rows}
        if self._importing:
            self._importing.cancel()
        self._context.gpus.keep(kept.job.code, kept.plan.summary.ranks, kept.job.description.gpus)
        self._context.templates.retire(keep={kept.job, kept.data_job})

    async def _import(self, order: ImportGeneration, slots: int) -> Generation:
        context, adopted = self._context, self.adopted
        if order.generation in self._by_id:
            return self._by_id[order.generation]
        if order.past:
            generation = await import_recorded(context, adopted, order.generation, order.past)
        elif order.asked:
            generation = await import_replacement(context, adopted, order, order.asked, slots)
        else:  # This host has the run's first code already, and only learns the leader's ID for it.
            generation = attrs.evolve(adopted, id=order.generation)
        self._by_id[generation.id] = generation
        return generation
