"""This module runs a job file's `collate` ahead of the loop, where nothing can tell the difference.

The rank's own `collate` is the one that counts, and snapshots hold its state. A collator has a copy
of that state, and only offers a batch. The rank takes it if these hold, and else collates itself:

- All that `collate` depends on is as it was when the copy was made. The rank checks that at the
  very moment at which it would have called `collate`.
- The collator has seen the call do nothing but return the batch (see `CollateReplica`).
- The first batch from this copy was equal to the rank's own.

So the batches never depend on where they were made, and timing may decide that. The rank begins
in the loop, and asks for collators once `collate` has proved costly and has left its state alone.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import attrs

from tenure.actors.collator.protocol import Collate, CollatorsWanted
from tenure.actors.collator.settings import ProcessSettings
from tenure.actors.consumer.collation import Collation, Fetch
from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.data.collating import Collated, collated
from tenure.data.digest import digest
from tenure.data.packing import Packed, fresh_bytes, read_at, unpack
from tenure.data.revision import Revision
from tenure.data.slots.handle import Unit
from tenure.job.declaration import Evaluation, Job
from tenure.loop.batches import StagedBatch
from tenure.loop.context import RankContext
from tenure.state.dependencies import CollateState, Dependencies, NotSelfContained

_HANDOVER_S = 0.002  # A `collate` that is quicker than this gains nothing from another process.
_HANDOVER_BYTES_PER_S = 2e9
_FIRST_PATIENCE_S = 0.1  # How much it collates in the loop before it tries. A failure doubles that.
_JUDGED_BATCHES = 32
_MOST_MISSES = 8
_QUEUED = 2  # How many units wait beside those that the collators are working on.


@attrs.define
class _Episode:
    """A stretch of the run in which `collate` has one state."""

    dependencies: Dependencies
    settings: ProcessSettings
    call_s: float
    """What one call takes in the loop."""
    revision: Revision | None = None
    """The state, for the collators. It is made once a call has left that state alone."""
    is_proven: bool = False
    expected: str = ""
    """The digest of a collator's batch, while the loop makes the same one to compare."""
    spent_s: list[float] = attrs.Factory(list)
    """How long the loop has been held up for each of the latest batches."""
    misses: int = 0
    """How many batches in a row the collators have failed at."""
    has_paid: bool = False


class Speculation:
    """Decides where each of a rank's training microbatches is collated."""

    def __init__(
        self, context: RankContext, collation: Collation, tell: Callable[[object], None]
    ) -> None:
        """`tell` sends the supervisor a message."""
        self._context = context
        self._collation = collation
        self._tell = tell
        self._is_given_up = False
        self._episode: _Episode | None = None
        self._patience_s = _FIRST_PATIENCE_S
        self._calls_s: list[float] = []
        """How long each call has taken since the rank has last thought of going ahead."""
        self._total_s = 0.0
        self._unsent: dict[int, Unit] = {}
        """The granted units that the loop has not taken, by their first sample IDs."""
        self._sent: dict[int, Future[StagedBatch]] = {}

    def expect(self, units: list[Unit]) -> bool:
        """Notes granted units. Returns whether the collators are likely to make their batches."""
        self._unsent.update((unit.first, unit) for unit in units if unit.size)
        if self._episode is None or not self._episode.is_proven:
            return False
        self._top_up(self._episode)
        return True

    def forget(self, unit: Unit) -> None:
        self._unsent.pop(unit.first, None)
        if future := self._sent.pop(unit.first, None):
            future.cancel()

    def take(self, unit: Unit, wait: Callable[[Future[StagedBatch]], None]) -> StagedBatch | None:
        """Returns the unit's batch, or None if `collate_in_the_loop` is to make it.

        None of the job's code may run between this call and the delivery.
        """
        self._unsent.pop(unit.first, None)
        future, state = self._sent.pop(unit.first, None), self._context.data.collate
        if state is None or self._is_given_up:
            return None
        try:
            if self._episode:
                return self._take_ahead(self._episode, state, unit, future, wait)
            if self._total_s >= self._patience_s:
                self._consider(state, unit)
        except NotSelfContained:
            self._end_episode()
        return None

    def collate_in_the_loop(self, spec: Job | Evaluation, samples: list[Any]) -> Collated:
        """Calls the rank's own `collate`, and learns from the call."""
        started_s = time.perf_counter()
        result = collated(spec, samples)
        took_s, episode = time.perf_counter() - started_s, self._episode
        if episode is None and self._context.data.collate and not self._is_given_up:
            self._calls_s.append(took_s)
            self._total_s += took_s
        elif episode and episode.revision is None:
            # The episode may rest on a single call, and a first one often loads something.
            episode.call_s = min(episode.call_s, took_s)
        elif episode and episode.expected:
            episode.is_proven = digest(result[:2]) == episode.expected
            episode.expected = ""
            if not episode.is_proven:  # It depends on what is not watched, such as the time.
                self._is_given_up = True
                self._end_episode()
        return result

    def _consider(self, state: CollateState, unit: Unit) -> None:
        """Begins an episode if the usual call costs more than handing it over would."""
        call_s = sorted(self._calls_s)[len(self._calls_s) // 2]
        self._calls_s, self._total_s = [], 0.0
        if call_s > self._handover_s(unit):
            self._episode = _Episode(state.watch(), ProcessSettings.read(), call_s)

    def _handover_s(self, unit: Unit) -> float:
        size_bytes = len(unit.keys) * self._context.stager.ring.handle.slot_bytes
        return _HANDOVER_S + size_bytes / _HANDOVER_BYTES_PER_S

    def _take_ahead(
        self,
        episode: _Episode,
        state: CollateState,
        unit: Unit,
        future: Future[StagedBatch] | None,
        wait: Callable[[Future[StagedBatch]], None],
    ) -> StagedBatch | None:
        started_s, started_cpu_s = time.perf_counter(), time.thread_time()
        if episode.dependencies.have_changed() or ProcessSettings.read() != episode.settings:
            raise NotSelfContained("its state has changed")
        if episode.revision is None:
            if time.thread_time() - started_cpu_s + self._handover_s(unit) > episode.call_s:
                raise NotSelfContained("checking and handing over take as long as a call")
            episode.revision = _revision_of(state, episode)
            self._tell(CollatorsWanted())
        if not episode.is_proven:
            if future:  # It was sent beside a trial that has failed.
                future.cancel()
            if self._collation.width:
                trial = self._submit(episode.revision, unit, _fetch_digest)
                self._top_up(episode)  # The other collators take on the state meanwhile.
                wait(trial)
                if offered := self._outcome(episode, trial):
                    episode.expected = offered.value
            return None
        self._top_up(episode)
        staged = None
        if future and not future.cancel():  # If no collator has begun it, none would be sooner.
            wait(future)
            staged = self._outcome(episode, future)
        self._judge(episode, time.perf_counter() - started_s + (0 if staged else episode.call_s))
        return staged

    def _outcome(self, episode: _Episode, future: Future[StagedBatch]) -> StagedBatch | None:
        """Returns a collator's batch, or None if it has none to offer."""
        if future.result().error is None:
            episode.misses = 0
            return future.result()
        episode.misses += 1
        if episode.misses >= _MOST_MISSES:
            raise NotSelfContained("the collators keep failing at it")
        return None

    def _judge(self, episode: _Episode, spent_s: float) -> None:
        """Ends the episode if most batches have held the loop up for as long as a call would."""
        episode.spent_s.append(spent_s)
        if len(episode.spent_s) == _JUDGED_BATCHES:
            episode.has_paid = sorted(episode.spent_s)[_JUDGED_BATCHES // 2] < episode.call_s
            episode.spent_s = []
            if not episode.has_paid:
                self._end_episode()

    def _end_episode(self) -> None:
        """Drops all that was collated ahead, and goes back to the loop for a while."""
        has_paid = self._episode is not None and self._episode.has_paid
        self._patience_s = _FIRST_PATIENCE_S if has_paid else 2 * self._patience_s
        self._episode = None
        while self._sent:
            self._sent.popitem()[1].cancel()

    def _top_up(self, episode: _Episode) -> None:
        while episode.revision and self._unsent:
            if len(self._sent) >= self._collation.width + _QUEUED:
                return
            unit = self._unsent.pop(next(iter(self._unsent)))
            self._sent[unit.first] = self._submit(episode.revision, unit)

    def _submit(
        self, revision: Revision, unit: Unit, fetch: Fetch | None = None
    ) -> Future[StagedBatch]:
        seed = self._context.seeding.for_collate("microbatch", unit.first, 0)
        order = Collate(unit, seed, revision, is_speculative=True)
        return self._collation.submit(order, None, fetch)


def _revision_of(state: CollateState, episode: _Episode) -> Revision:
    part, memory = state.capture(episode.dependencies), shared_memory("revision")
    Packed((part, episode.settings)).write_at(memory, 0)
    return Revision(digest((part and part["key"], episode.settings)), memory)


def _fetch_digest(unit: Unit, output: Descriptor, size_bytes: int) -> StagedBatch:
    """Reads a collator's batch only to take its digest."""
    try:
        return StagedBatch(
            unit.size, digest(unpack(read_at(output, 0, fresh_bytes(size_bytes)))[:2])
        )
    except Exception as error:
        return StagedBatch(unit.size, error=error)
