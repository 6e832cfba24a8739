"""The consumer: runs the user's `train` once, and says how that ended."""

import atexit
import contextlib

import torch

from tenure.actors.consumer.backend import SupervisedBackend
from tenure.actors.consumer.failure import describe
from tenure.actors.consumer.protocol import CONSUMER, RankSpec, Returned, StandbySpec
from tenure.actors.consumer.standby import StandbyBackend
from tenure.actors.phases import Phase
from tenure.actors.runtime.actor import Actor, Quit
from tenure.actors.runtime.startup import flush_output
from tenure.actors.template.actor import Threads, import_job
from tenure.actors.template.code import Code, importer
from tenure.actors.template.files import Reads, open_files
from tenure.actors.template.protocol import Imported
from tenure.data.slots.memory import keep_freed_pages
from tenure.job.declaration import Job
from tenure.loop.backend import Leave
from tenure.loop.run import Run


class Consumer(Actor):
    accepts = CONSUMER.accepts

    def __init__(self, rank_spec: RankSpec | StandbySpec) -> None:
        self._rank_spec = rank_spec
        keep_freed_pages()

    def _serve(self) -> None:
        mailroom, rank_spec = self._mailroom, self._rank_spec
        assignment = rank_spec.assignment
        backend: SupervisedBackend | None = None
        outcome: object
        is_over = False
        # This runs after the job's own handlers. A later incarnation goes on with the same files.
        atexit.register(lambda: open_files.close() if is_over else open_files.flush())
        try:
            with Reads(assignment.directory) as reads:
                job = self._job(rank_spec.code)
                importer.on_new = lambda source: mailroom.parent.tell(Imported(source))
                torch.set_num_threads(Threads.per_rank(assignment.threads_shared_by))
                backend = (
                    StandbyBackend(job, rank_spec, mailroom, reads)
                    if isinstance(rank_spec, StandbySpec)
                    else SupervisedBackend(job, rank_spec, mailroom, reads)
                )
                run = Run(backend)
                backend.seeding.begin_set_up()
                job.train(run)
            outcome = Returned(run._loop.conclude())
        except Leave:
            return
        except BaseException as error:
            if backend and backend.is_standing_by:
                backend.abandon_rehearsal(error)
            outcome = describe(error, Phase(mailroom.heartbeat.phase))
        is_over = True
        flush_output()
        open_files.flush()
        if backend:
            with contextlib.suppress(RuntimeError):  # The GPU may be past asking.
                backend.meter(force=True)
        mailroom.parent.tell(outcome)
        self._linger()

    def _job(self, code: Code) -> Job:
        return import_job(code)

    def _linger(self) -> None:
        """Keeps our connections open, so no peer fails for want of them and takes the blame."""
        parent = self._mailroom.parent
        while not parent.channel.ended and Quit() not in parent.unread:
            parent.unread.extend(parent.channel.receive(block=True))
