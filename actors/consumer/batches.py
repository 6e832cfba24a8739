"""This module is a consumer's batch source: the samples that the ledger grants it in the slots."""

import contextlib
from collections.abc import Generator
from concurrent import futures

from tenure.actors.consumer.commits import COLLATION_POLL_S, CoordinatorChannel
from tenure.actors.consumer.feed import Feed
from tenure.actors.consumer.warmup_batch import warmup_batch_of
from tenure.data.slots.handle import Unit
from tenure.job.errors import JobError
from tenure.job.schedule import Position
from tenure.loop.batches import StagedBatch
from tenure.loop.context import RankContext
from tenure.loop.protocol import RowKey
from tenure.loop.work import Work


class LedgerBatches:
    """The `BatchSource` of a consumer.

    The `Feed` asks for the samples and stages them ahead. This class does the waiting for them,
    through the commit channel, so that a rank that waits still hears and obeys its orders.
    """

    def __init__(self, context: RankContext, feed: Feed, channel: CoordinatorChannel) -> None:
        self._context = context
        self._feed = feed
        self._channel = channel
        self._abandoned: list[tuple[str, int]] = []
        """The set and the first ID of each group that was asked for but will not be used."""

    def await_step(self, step: int) -> Work:
        shape = self._channel.await_permission(step)
        share = self._feed.work(step)
        work = Work(share.units if share else [], shape)
        if self._channel.owes_warmup_batch:
            self._channel.owes_warmup_batch = False
            with contextlib.suppress(JobError):  # There is no memory for the copy.
                self._channel.report(warmup_batch_of(work, self._context.stager))
        return work

    def revise(self, position: Position) -> None:
        self._feed.revise(position, self._context.data.training)

    def microbatch(self, unit: Unit, pass_number: int) -> StagedBatch:
        self._channel.poll(0)
        return self._feed.take(unit, pass_number, self._await_collator)

    def groups(
        self, source: str, groups: dict[RowKey, range]
    ) -> Generator[StagedBatch, None, None]:
        self._feed.expect_groups(source, groups, self._context.data.evaluation)
        taken = 0
        try:
            for ids in groups.values():
                self._channel.poll(0)
                self._channel.obey_orders()
                staged = self._take_group(source, ids.start)
                taken += 1
                self._channel.meter.send_if_due()
                yield staged
        except GeneratorExit:  # The mapped function raised. `evaluate` may catch that and go on.
            never_asked = self._feed.abandon_groups()
            left = [ids.start for ids in groups.values()][taken:]
            self._abandoned += [(source, first) for first in left if first not in never_asked]
            raise

    def release_abandoned(self) -> None:
        # A read cannot be cancelled, so each group is taken, which frees its slots, and dropped.
        while self._abandoned:
            source, first = self._abandoned.pop(0)
            self._take_group(source, first)

    def _take_group(self, source: str, first: int) -> StagedBatch:
        while (unit := self._feed.unit(source, first)) is None:
            self._channel.poll(None)
            self._channel.obey_orders()
        return self._feed.take(unit, 0, self._await_collator)

    def _await_collator(self, future: "futures.Future[StagedBatch]") -> None:
        """Waits with the rank's clock stopped, since a collator has a time limit of its own."""
        if future.done():
            return
        with self._context.heartbeat.paused():
            while not futures.wait([future], COLLATION_POLL_S).done:
                self._channel.poll(0)
