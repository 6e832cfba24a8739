"""The loop's backend under `--inline`: the ledger and one worker in the loop's own thread."""

from collections.abc import Callable, Generator

from tenure.actors.consumer.local_pipeline import LocalPipeline
from tenure.actors.coordinator.protocol import Agreed, Sums, means
from tenure.actors.ledger.machine import Rules
from tenure.actors.phases import Phase
from tenure.actors.runtime.descriptors import Descriptor, shared_memory
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.data.datasets import Datasets
from tenure.data.slots.handle import Unit
from tenure.job.cursor import Bookmark, Shape
from tenure.job.declaration import Job
from tenure.job.schedule import Portion
from tenure.loop.backend import Backend
from tenure.loop.batches import StagedBatch
from tenure.loop.group import Group
from tenure.loop.protocol import Assignment, Entered, RowKey
from tenure.loop.work import Work, group_in
from tenure.state import snapshot
from tenure.state.parts import Shards


class InlineBackend(Backend):
    def __init__(
        self,
        job: Job,
        datasets: Datasets,
        assignment: Assignment,
        rules: Rules,
        saved: Shards | None,
        report: Callable[[object], None],
        find: Callable[[Bookmark], Bookmark | None],
    ) -> None:
        whole = Portion(rules.batch_size, 0, rules.batch_size)
        self._supply = LocalPipeline(datasets, assignment, rules, whole, report, find)
        heartbeat, losses = Heartbeat(), shared_memory("losses")
        group = Group(0, 1, assignment.cuda, None, heartbeat)
        super().__init__(job, assignment, group, self._supply.ring, heartbeat, saved, losses)
        self._datasets, self._report = datasets, report
        self._shape: Shape | None = None

    def enter(self, entered: Entered) -> None:
        self._datasets.begin_at(self.position.cursor)  # The set-up has settled the seeds.
        self._report(entered)

    def await_step(self, step: int) -> Work:
        self.heartbeat.phase = Phase.LOADING
        work = self._supply.share(self.assignment.schedule.batches.ids(step))
        self._shape = work.shape and Shape.of([work.shape])
        return Work(work.units, self._shape)

    def microbatch(self, unit: Unit, number: int) -> StagedBatch:
        return self._stage(unit, "microbatch", unit.first, number)

    def groups(
        self, source: str, groups: dict[RowKey, range]
    ) -> Generator[StagedBatch, None, None]:
        for key, ids in groups.items():
            grant = self._supply.read(source, ids, self.position.step)
            try:
                staged = self._stage(
                    group_in(grant, self.stager.ring, self.assignment), "group", *key
                )
            finally:
                self._supply.release(source, ids)
            yield staged

    def finish(self, step: int, evaluation: bool, logged: Sums, stop: bool, left: bool) -> None:
        shape = None if evaluation else self._shape
        position = self.position = self.position.after(step, evaluation, stop, left, shape)
        self._supply.move_to(position)
        news = (shape.samples, shape.bookmarks) if shape else (None, ())
        self._report(Agreed(position, evaluation, means(logged), *news))

    def report(self, message: object) -> None:
        self._report(message)

    def write_snapshot(self, memory: Descriptor) -> None:
        buffer = snapshot.MappedBuffer(memory)
        buffer.write(self.kept.capture())
        buffer.release()
        self.check_written(buffer)
        if self.kept.proof.is_due(buffer):
            self.kept.proof.check(buffer)

    def _stage(self, unit: Unit, *purpose: int | str) -> StagedBatch:
        if unit.size and self.job._collates_ahead(unit.source):
            return self.stager.collate_as_a_collator(unit, self.collate_seed(*purpose))
        return self.stager.stage(unit)
