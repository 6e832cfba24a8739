"""`tenure start --inline`: the same samples and seeds in one process, for a debugger."""

import asyncio
import bdb
import contextlib
import os
import sys
import time
from collections.abc import Generator, Iterator
from typing import Any

import threadpoolctl
import torch

from ..actors.archivist import actor as archivist
from ..actors.archivist.protocol import Open, Write
from ..actors.coordinator.protocol import Sums
from ..actors.data.datasets import Datasets
from ..actors.data.sample_seeds import SampleSeeder
from ..actors.errors import JobError, Refused, refusal_of
from ..actors.job import Job, JobSummary
from ..actors.ledger.loads import MOST_SUBSTITUTES
from ..actors.loop.backend import Backend
from ..actors.loop.batches import Staged, Unit
from ..actors.loop.group import Group
from ..actors.loop.protocol import Entered
from ..actors.loop.run import Run
from ..actors.phases import Phase
from ..actors.runtime.descriptors import shared_memory
from ..actors.runtime.errors import Fault
from ..actors.runtime.vitals import Vitals
from ..actors.schedule import TRAINING, Position, split
from ..actors.slots.handle import RingHandle
from ..actors.slots.ring import Ring
from ..actors.state import snapshot
from ..actors.template.actor import Threads, import_job
from ..actors.template.protocol import Warned
from ..supervisor.checkpoints import PERIOD_S, Checkpoints
from ..supervisor.console import Console
from ..supervisor.folder import RunFolder, write_json
from ..supervisor.journal import Journal
from ..supervisor.launch import Launch, start_afresh
from ..supervisor.main import open_run
from ..supervisor.metrics import Metrics
from ..supervisor.pace import Pace
from ..supervisor.plan import Plan, make_plan, override
from ..supervisor.snapshots import Snapshots

_SLOT_BYTES = 1 << 16  # Larger samples spill, which is slower and needs no sizing.


def run_inline(launch: Launch) -> int:
    folder, journal = open_run(launch, Console(bar=False))
    with _as_refusal(f"importing {launch.code.path}"):
        job = import_job(launch.code)
    with _as_refusal("building the dataset"):
        datasets = Datasets(job, journal.warn_once)
    outline = override(JobSummary.of(job), launch.overrides | {"ranks": 1})
    plan = make_plan(outline, datasets.lengths, torch.cuda.device_count())
    launch = start_afresh(launch, folder, journal) if launch.fresh else launch
    backend = _InlineBackend(job, datasets, plan, launch, folder, journal)
    if backend.resumption and backend.resumption.completed:
        journal.console.say(backend.resumption.describe_completion())
        return 0
    torch.set_num_threads(Threads.per_rank(1))
    run = Run(backend)
    backend.seed("train")
    try:
        job.train(run)
        backend.log("end", run._conclude())
        backend.save(completed=True)
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        if isinstance(error, JobError) and backend.vitals.phase <= Phase.RESTORE:
            raise
        if isinstance(error, SystemExit) and not error.code:
            backend.end("stopped", f"the job called sys.exit({error.code!r})")
            return 0
        fault = Fault.of(error)
        if not isinstance(error, bdb.BdbQuit):
            print(fault.traceback, end="", file=sys.stderr)
        backend.end("failed", f"failed after step {backend.position.step}: {fault.summary}")
        return 1
    finally:
        backend.metrics.flush()
        journal.console.close()
    backend.end("completed", f"completed at step {backend.position.step}")
    return 0


@contextlib.contextmanager
def _as_refusal(doing: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise Refused(refusal_of(error, doing)) from None


async def _archive(message: Write | Open) -> Any:
    return archivist.serve(message)


class _InlineBackend(Backend):
    def __init__(
        self,
        job: Job,
        datasets: Datasets,
        plan: Plan,
        launch: Launch,
        folder: RunFolder,
        journal: Journal,
    ) -> None:
        self._datasets, self._journal, self._pace = datasets, journal, Pace()
        self._thread_pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
        self._folder, self._job_path = folder, launch.code.path
        snapshots = self._snapshots = Snapshots()
        self._checkpoints = Checkpoints(folder, journal, snapshots, _archive)
        identity = folder.identity()
        found = self.resumption = asyncio.run(self._checkpoints.resume(launch, plan, identity))
        if found is None:
            self._checkpoints.refuse_if_unreadable()
        plan = found.plan if found else plan
        folder.write_record(identity)
        self._checkpoints.set_torn_aside()
        assignment = plan.assignment(folder.path, identity["id"], "inline", snapshots.position)
        slots = max(plan.outline.batch_size, plan.outline.group_size)
        handle = RingHandle(shared_memory("slots"), shared_memory("spill"), slots, _SLOT_BYTES)
        os.ftruncate(handle.memory.fileno(), slots * _SLOT_BYTES)
        saved = snapshots.current.buffer.memory if snapshots.current else None
        group, losses = Group(0, 1, plan.cuda, None), shared_memory("losses")
        super().__init__(job, assignment, group, Ring(handle), Vitals(), saved, losses)
        self._units: dict[int, Unit] = {}
        self._seeder = SampleSeeder()
        if not (found and found.completed):
            self.metrics = Metrics(folder.metrics, found.position if found else None)
            journal.say("started", plan.describe(), job=launch.code.path, **plan.facts())
            for warning in plan.warnings():
                journal.warn(warning)

    def enter(self, entered: Entered) -> None:
        if self.resumption:
            self.resumption.announce(self._journal, entered.restoration)
        self.log("start", entered.logged)
        self._pace.on_start(time.monotonic())

    def await_step(self, step: int) -> None:
        self.vitals.phase = Phase.WAITING
        ids = range((step - 1) * self.job.batch_size, step * self.job.batch_size)
        self._load(TRAINING, ids)
        self._units = {
            part.start: Unit(TRAINING, part, ((part.start - ids.start, len(part)),))
            for part in split(ids, self.assignment.microbatch)
        }

    def unit(self, first: int) -> Unit:
        return self._units[first]

    def microbatch(self, first: int) -> Staged:
        return self.stager.stage(self._units[first])

    def groups(self, source: str, groups: list[range]) -> Generator[Staged, None, None]:
        for ids in groups:
            self._load(source, ids)
            yield self.stager.stage(Unit(source, ids, ((0, len(ids)),)))

    def finish(self, step: int, evaluation: bool, logged: Sums, stop: bool, left: bool) -> None:
        schedule, now_s = self.assignment.schedule, time.monotonic()
        self.position = Position(step, evaluation or left, stop or left or self.position.stopping)
        self.log("evaluation" if evaluation else "train", logged)
        if not evaluation:
            self._pace.on_commit(now_s)
        speed = self._pace.steps_per_s(now_s)
        left_s = (schedule.total_steps - step) / speed if speed else None
        samples_per_s, latest = speed * schedule.batch_size, self.metrics.latest
        self._journal.console.progress(step, schedule.total_steps, samples_per_s, left_s, latest)
        every = self.assignment.policy.checkpoint_every
        due = (every and step % every == 0) or now_s - self._checkpoints.tried_s > PERIOD_S
        if not schedule.evaluation_due(self.position) and (due or schedule.is_last(self.position)):
            self._take_snapshot()
            self.save()

    def report(self, message: object) -> None:
        if isinstance(message, Warned):
            self._journal.warn_once(message.text)

    def log(self, phase: str, sums: Sums) -> None:
        self.metrics.add_sums(self.position.step, phase, sums)
        self.metrics.flush()

    def save(self, completed: bool = False) -> None:
        if self._snapshots.current:
            asyncio.run(self._checkpoints.save(self._snapshots.current, completed))

    def end(self, state: str, summary: str) -> None:
        """Says how the run ended, and leaves that for `tenure status` and `tenure list`."""
        step = self.position.step
        self._journal.console.close()
        self._journal.say(state, summary, step=step)
        status: dict[str, Any] = {
            "state": state,
            "dir": str(self._folder.path),
            "job": self._job_path,
            "step": step,
            "frontier": step * self.job.batch_size,
            "slots": {},
            **dict.fromkeys(("pid", "generation", "microbatch", "ranks", "total_steps")),
            **dict.fromkeys(("leases", "gpus", "actors", "events"), ()),
        }
        write_json(self._folder.status, status)

    def _take_snapshot(self) -> None:
        buffer = self._snapshots.spare_buffer()
        mapped = snapshot.Buffer(buffer.memory)
        mapped.write(self.kept.capture())
        mapped.release()
        if self.kept.proof.is_due(mapped):
            self.kept.proof.check(mapped)
        self._snapshots.accept(buffer.number, self.position, self.assignment.facts)

    def _load(self, source: str, ids: range) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a worker, since it can change a sum's rounding.
        try:
            write = None
            with self._thread_pools.limit(limits=1):
                for slot, sample_id in enumerate(ids):
                    sample = self._sample(source, sample_id)
                    write = write or self.stager.ring.writer(source, sample)
                    write(slot, sample_id, sample)
        finally:
            torch.set_num_threads(threads)

    def _sample(self, source: str, sample_id: int, substitute: int = 0) -> Any:
        index, seed = next(self._datasets.look_up(source, sample_id, 1, substitute))
        self._seeder.seed(seed)
        try:
            return self._datasets.fetcher(source)(sample_id, index, seed)
        except JobError:
            raise
        except Exception as error:
            error.add_note(f"while loading sample {sample_id} (dataset index {index})")
            substitutes = self.assignment.policy.on_bad_sample == "substitute"
            if not substitutes or substitute == MOST_SUBSTITUTES or isinstance(error, bdb.BdbQuit):
                raise
            message = f"sample {sample_id} (dataset index {index}) failed; another takes its place"
            self._journal.say("substituted", message, id=sample_id, index=index)
        return self._sample(source, sample_id, substitute + 1)
