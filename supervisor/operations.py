"""The requests that change a run's course: replace, pause, resume and checkpoint."""

from typing import Any

import cattrs

from ..actors.errors import JobError, Refusal
from ..actors.job import whole
from .director import Director
from .replacement import Wish
from .requests import BadRequest, Progress, Requests, Result
from .training import ENDED


class Operations(Requests):
    _training: Director

    async def _operate(self, request: dict[str, Any], progress: Progress) -> Result:
        match request:
            case {"request": "replace"}:
                return await self._replace(request, progress)
            case {"request": "pause"}:
                return await self._pause()
            case {"request": "resume"}:
                return await self._resume()
            case {"request": "checkpoint"}:
                return await self._checkpoint(progress)
        raise BadRequest(f"not a request: {str(request)[:100]}")

    async def _replace(self, request: dict[str, Any], progress: Progress) -> Result:
        training = self._training
        try:
            wish = cattrs.structure(request, Wish)
            for name in ("microbatch", "ranks"):
                whole(name, 1 if request.get(name) is None else request[name])
        except (cattrs.BaseValidationError, JobError) as error:
            raise BadRequest(str(error)) from None
        progress("importing the new code")
        try:
            replacement = await training.stage(wish)
            if (total := replacement.setup.plan.schedule.total_steps) < training.step:
                raise JobError(f"the new job has {total} steps, and the run is at {training.step}")
            progress("waiting for a boundary between steps")
            training.waiting = replacement
            training.interrupt()
            await self._context.until(lambda: not training.waiting or training.state in ENDED)
            progress("trying the new code")
            replacement.verdict.add_done_callback(self._context.notify)
            await self._context.until(lambda: replacement.verdict.done() or training.state in ENDED)
            if not replacement.verdict.done():
                raise JobError(f"the run ended before it could be replaced: {training.summary}")
            if isinstance(verdict := replacement.verdict.result(), JobError):
                await self._context.until(training.is_settled)
                raise verdict
            return verdict
        finally:
            training.retire_others()

    async def _pause(self) -> Result:
        training = self._training
        training.parked = training.parked or "paused"
        training.interrupt()
        await self._until(lambda: training.state == training.parked)
        return {"message": f"{training.state} at step {training.step}", "step": training.step}

    async def _resume(self) -> Result:
        training, step = self._training, self._training.step
        if not training.parked:
            return {"message": "the run is not paused", "step": step}
        training.parked = training.failure = None
        self._context.journal.say("unpaused", f"resuming from step {step}", step=step)
        self._context.notify()
        await self._context.until(training.is_settled)
        if training.failure:
            raise JobError(str(training.failure))
        return {"message": f"resumed from step {step}", "step": step}

    async def _checkpoint(self, progress: Progress) -> Result:
        training, snapshots, step = self._training, self._training.snapshots, self._training.step
        asked = None

        def is_covered() -> bool:
            nonlocal asked
            if training.state in ("paused", "held") or (
                snapshots.current and snapshots.position.step >= step
            ):
                return True
            if training.term and training.term.entered and training.term is not asked:
                asked = training.term
                asked.ask_for_snapshot()
            return False

        await self._context.until(lambda: is_covered() or training.state in ENDED)
        if (snapshot := snapshots.current) is None:
            raise JobError("there is nothing to save: the job has not reached its loop")
        progress(f"writing step {snapshot.position.step}")
        path = await training.save(snapshot, completed=training.state == "completed")
        if isinstance(path, Refusal):
            raise JobError(path.reason)
        return {"message": f"saved {path}", "path": str(path), "step": snapshot.position.step}
