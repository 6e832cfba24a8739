"""Makes a host's first import of the job, and keeps `run.json` in step with the adopted code.

The two belong together because of the run's *conventions*: its seeds, and the edition of the rules
that pick its samples. A continued run reads them from `run.json` and imports the job under them. A
new run learns them in stages, from the import and then from the first set-up, and records them.
"""

import contextlib
from typing import Any

import attrs

from tenure.actors.template.code import Code
from tenure.job.conventions import IMPORTING_AGAIN, Conventions
from tenure.job.errors import JobError
from tenure.job.summary import JobSummary
from tenure.supervisor.continuation import Continuation
from tenure.supervisor.launch import Launch
from tenure.supervisor.node.checkpoints import Checkpoints
from tenure.supervisor.node.context import Context
from tenure.supervisor.policy.commands import RunState
from tenure.supervisor.policy.generation import Generation, ImportedJob
from tenure.supervisor.records.last_status import last_status


class RunRecord:
    """What one host knows of the run's identity, its remembered settings and its conventions."""

    _continuation: Continuation

    def __init__(self, context: Context, launch: Launch, checkpoints: Checkpoints) -> None:
        self.identity = context.folder.identity()
        """The contents of `run.json`."""
        self._context = context
        self._checkpoints = checkpoints
        self._is_follower = launch.cluster.node > 0

    async def import_job(
        self, launch: Launch, record: dict[str, Any] | None
    ) -> tuple[ImportedJob, JobSummary]:
        """Imports the job as the run with this `run.json` has it, or as a new run if that is None.

        It returns the import, and the job's settings with the flags and the record applied.
        """
        self._continuation = Continuation(launch, self._context.folder, record)
        job = await self._import(self._continuation.code)
        summary = self._continuation.summary(job.description.summary)
        # A run that is complete will most likely train no more. If it does, the driver takes them.
        ending = None if launch.fresh else last_status(self._context.folder)
        if self._is_follower or not (ending and ending["state"] == RunState.COMPLETED):
            self._context.gpus.take(job.code, summary.ranks, job.description.gpus)
        return job, summary

    def switch_to(self, launch: Launch, record: dict[str, Any], adopted: Generation) -> bool:
        """Goes by another host's `run.json` if the imported job suits it, and returns whether."""
        wanted, job = Continuation(launch, self._context.folder, record), adopted.job
        # A script's template has run none of its code, so it serves under any seed.
        conventions = wanted.code.conventions if job.code.script else job.code.conventions
        was = attrs.evolve(self._continuation.code, sources={}, conventions=conventions)
        is_same_code = was == attrs.evolve(wanted.code, sources={})
        if is_same_code and wanted.summary(job.description.summary) == adopted.plan.summary:
            self._continuation = wanted
            self._follow(conventions)
            return True
        return False

    def settle(self, training_seed: int | None) -> None:
        """Completes the conventions with the seed that the first set-up has led to."""
        conventions = self._context.templates.conventions
        self._follow(attrs.evolve(conventions, training_seed=training_seed))

    def update(self, adopted: Generation, has_begun: bool) -> None:
        """Brings the identity up to date with the adopted code, and writes it in a begun run."""
        job = adopted.job
        record = self._continuation.record(job.code, job.description.summary, adopted.plan.summary)
        if self._is_follower and has_begun and adopted.number == 1:
            del record["settings"]  # Host 0's arguments are the run's, until a replacement.
        before, self.identity = self.identity, self.identity | record
        if has_begun and self.identity != before:
            with contextlib.suppress(JobError):  # A full disk is no reason to end a run.
                self._context.folder.write_record(self.identity)

    def announce_remembered(self, declared: JobSummary) -> None:
        """Tells the user which flags of an earlier start still hold, if any do."""
        if remembered := self._continuation.describe(declared):
            self._context.journal.say("remembered", remembered, "yellow")

    async def _import(self, code: Code) -> ImportedJob:
        templates = self._context.templates
        self._follow(code.conventions)
        job = await templates.load(code, 1)
        if code.conventions.build_seed is not None:  # The run has its conventions already.
            return job
        found = job.description.conventions
        if found.import_seed == code.conventions.import_seed:
            self._follow(found)
            return job
        # The job names a seed, which should have held during the import that has revealed it. Few
        # modules can be imported twice, so that takes a new process.
        self._context.journal.say("importing", IMPORTING_AGAIN)
        templates.retire(keep=set())
        seeded = attrs.evolve(code.conventions, import_seed=found.import_seed)
        return await self._import(attrs.evolve(code, conventions=seeded))

    def _follow(self, conventions: Conventions) -> None:
        self._context.templates.follow(conventions)
        self._checkpoints.conventions = conventions
