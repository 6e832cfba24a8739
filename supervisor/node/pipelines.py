"""A host's present supply, and swapping it when the data's code or the host's portion changes."""

from tenure.actors.consumer.protocol import Metered
from tenure.actors.runtime.child import Child
from tenure.job.schedule import Position
from tenure.job.summary import JobSummary
from tenure.supervisor.node.bookmarks import Bookmarks
from tenure.supervisor.node.collators import Collators
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.pipeline import DataPipeline
from tenure.supervisor.node.usage import Usage
from tenure.supervisor.plan import Plan, default_workers
from tenure.supervisor.policy.autoscaling import Autoscaler
from tenure.supervisor.policy.generation import Generation, ImportedJob
from tenure.supervisor.policy.timeouts import Timeouts


class DataPipelines:
    def __init__(
        self, context: Context, generation: ImportedJob, outline: JobSummary, bookmarks: Bookmarks
    ) -> None:
        self.timeouts = Timeouts(outline.policy)
        workers = outline.workers or default_workers()
        self.current = DataPipeline(context, generation, workers, self.timeouts, bookmarks)
        self.collators = Collators(context, self.timeouts)
        self._autoscaling = None if outline.workers else Autoscaler()
        """For as long as nobody has named a number of workers."""
        self._usage = Usage()
        self._bookmarks = bookmarks
        self._context = context
        self._asked = outline.workers
        """The number of workers that the job asks for."""
        self._before_trial: int | None = None
        self._is_swapping = False

    def adapt(self, now_s: float, plan: Plan, metered: Metered | None) -> None:
        """A stream's lanes would have to move and catch up, so its workers stay as they are."""
        supply = self.current
        if self._autoscaling is None or plan.lanes or self._is_swapping:
            return
        period = self._usage.period(now_s, supply.working_pids(), metered)
        if period and (workers := self._autoscaling.decide(period)) != supply.workers:
            reason = f"the loop waited for data {period.waiting:.0%} of the time"
            reason = reason if workers > supply.workers else "more did not help"
            self._context.journal.record("workers", f"{workers} workers: {reason}", workers=workers)
            self._resize(workers)

    def set_workers(self, workers: int) -> None:
        self._before_trial = self._autoscaling = None
        self._resize(workers)

    def _resize(self, workers: int) -> None:
        self.collators.grow(workers)
        if self._is_swapping:  # The old supply is closed. The new one takes the number from it.
            self.current.workers = workers
        else:
            self.current.resize(workers)

    async def open(self, generation: Generation, position: Position, renew: bool) -> Child:
        """The ledger, of a supply that suits the generation."""
        plan, supply = generation.plan, self.current
        self.timeouts.policy = plan.outline.policy
        self._follow(plan.outline)
        if supply.generation is not generation.data_job or supply.portion != plan.portion:
            await self._swap(generation, position)
        return await self.current.open(plan, position, renew)

    def on_kept(self, outline: JobSummary, is_adopted: bool) -> None:
        if self._before_trial is not None and not is_adopted:
            self._asked = outline.workers
            self.set_workers(self._before_trial)
            self._autoscaling = None if outline.workers else Autoscaler()
        self._follow(outline)
        self._before_trial = None

    def _follow(self, outline: JobSummary) -> None:
        """Only a job that asks for another number of workers overrules `tenure workers`."""
        if outline.workers != self._asked:
            before, self._asked = self.current.workers, outline.workers
            self.set_workers(outline.workers or default_workers())
            self._before_trial, self._autoscaling = (
                before,
                None if outline.workers else Autoscaler(),
            )

    async def _swap(self, generation: Generation, position: Position) -> None:
        old, self._is_swapping = self.current, True
        # One worker is needed to size the slots, even if it is parked afterwards.
        new = DataPipeline(
            self._context,
            generation.data_job,
            max(old.workers, 1),
            self.timeouts,
            self._bookmarks,
        )
        try:
            await old.close()
            await new.begin()
            await new.size(generation.plan, position)
            self.current = new
        finally:
            if self.current is old:
                await new.close()
            self._is_swapping = False
            self.current.resize(old.workers)
