"""This module finds a step's samples again without training, for `tenure samples`.

It imports the code that the run recorded for that step. The indices of an indexed or batched
dataset follow from the sample IDs. A stream has to be read, from the nearest earlier checkpoint.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch.utils._pytree import tree_map

from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.cli.local.pipeline import LocalPipeline
from tenure.cli.local.run import LocalRun, as_refusal, recorded_code
from tenure.data.seeds import derive
from tenure.data.source import MapSource
from tenure.job.cursor import Cursor, Shape
from tenure.job.errors import JobError
from tenure.job.kinds import SourceKind
from tenure.job.schedule import TRAINING, Position
from tenure.loop.batches import Stager
from tenure.loop.protocol import Assignment, AttemptSpec
from tenure.loop.work import Work, samples_in
from tenure.state import opening
from tenure.state.sources import ImportKind
from tenure.supervisor.node.bookmarks import Bookmarks
from tenure.supervisor.plan import Plan, make_plan, override
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History, Stretch
from tenure.supervisor.records.provenance import Provenance


def stretch_for(folder: RunFolder, step: int) -> Stretch:
    """Returns the record of the code and ranks of a step, or the first if the step has none."""
    stretches = (history := History.read(folder)).stretches
    if not stretches:
        raise JobError(f"the run {folder.name} has not finished a step yet; try again once it has")
    return history.stretch_of(step) or stretches[0]


class PastStep:
    """The samples of one step of a run, which it can list or load."""

    def __init__(
        self, folder: RunFolder, step: int, scratch: Path, warn: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._step = step
        stretch, provenance = stretch_for(folder, step), Provenance(folder)
        record = provenance.read(stretch.code)
        # After a replacement of only the loop, the workers went on with older code.
        workers = provenance.read(record.data) if record.data else record
        self._local = LocalRun(recorded_code(folder, workers, scratch), warn=lambda text: None)
        split = {"ranks": stretch.ranks // stretch.nodes, "microbatch": stretch.microbatch}
        summary = override(self._local.declared, record.settings | split | {"slots": None})
        summary = attrs.evolve(summary, sets=(), group_size=0)  # Nothing is evaluated here.
        lengths, hosts = self._local.datasets.lengths, range(stretch.nodes)
        self._plans = [make_plan(summary, lengths, 0, stretch.nodes, node) for node in hosts]
        if step > (last := self._plans[0].schedule.end_step):
            raise JobError(f"the run has only {last} steps")
        changed = min((each["step"] for each in _events(folder, "data_changed")), default=step)
        if changed < step:
            warn(
                f"the loop had changed the job's data by step {changed + 1}. These samples are of "
                f"the data as the job builds it, so the run may have had others; `tenure replay "
                f"{step} --pdb` loads them with the changes"
            )

    def listed(self) -> list[dict[str, int]]:
        """Returns each sample's `id` and `index`, and for a stream its `lane` as well."""
        plan, source = self._plans[0], self._local.datasets.training
        if not isinstance(source, MapSource):
            given = _assignment(plan, Position())
            shares = self._shares()
            return [
                each for pipeline, work in shares for each in samples_in(work, pipeline.ring, given)
            ]
        pairs = source.indices_of(plan.schedule.batches.ids(self._step))
        substitutes = _substitutes(self._folder)
        return [{"id": n, "index": substitutes.get((n, index), index)} for n, index in pairs]

    def batch(self) -> Any:
        """Returns the microbatches as the loop got them: joined into one if they fit, or a list."""
        job, batches = self._local.job, []
        for pipeline, work in self._shares():
            stager = Stager(
                job, pipeline.ring, torch.device("cpu"), Heartbeat(), defaultdict(float)
            )
            for unit in work.units:
                seed = derive(job._training_seed, "collate", "microbatch", unit.first, 0)
                with as_refusal("making the batch"):
                    if job._collates_ahead(TRAINING):
                        staged = stager.collate_as_a_collator(unit, seed)
                    else:
                        staged = stager.stage(unit)
                    batch = stager.deliver(TRAINING, staged, seed)
                batches.append(dict(batch) if isinstance(batch, Mapping) else batch)
        if len(batches) == 1:
            return batches[0]
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return tree_map(lambda *parts: torch.cat(parts), *batches)
        return batches

    def _shares(self) -> list[tuple[LocalPipeline, Work]]:
        """Loads the step, and returns each replica's share with the pipeline that holds it.

        Each host has its own pipeline, since each cut its own portion from its own lanes.
        """
        bookmarks, schedule = Bookmarks(), self._plans[0].schedule
        if self._plans[0].kind is SourceKind.STREAMED:
            position = self._start(bookmarks)
        else:
            position = Position(self._step - 1)
        pipelines = []
        for plan in self._plans:
            assignment = _assignment(plan, position)
            pipelines.append(self._local.pipeline(plan, assignment, bookmarks, lambda news: None))
        replicas = self._plans[0].replicas
        while not (position.step and schedule.is_last(position)):
            step, shares = position.step + 1, []
            with as_refusal("loading the samples"):
                for replica in range(replicas):
                    pipeline = pipelines[replica * len(pipelines) // replicas]
                    ids = schedule.batches.share(step, replicas, replica)
                    shares.append((pipeline, pipeline.share(ids)))
            if step == self._step:
                return shares
            shape = Shape.of([work.shape for _, work in shares if work.shape])
            position = position.after(step, evaluation=False, stop=False, left=False, shape=shape)
            for pipeline in pipelines:
                pipeline.move_to(position)
        raise JobError(f"the run has only {position.step} steps")

    def _start(self, bookmarks: Bookmarks) -> Position:
        """Returns where to begin reading a stream, and adds that checkpoint's iterator states."""
        earlier = [path for at, path in self._folder.reachable_checkpoints() if at < self._step]
        origin = History.read(self._folder).origin
        if origin and origin.step >= self._step:
            raise JobError(f"the run began after step {origin.step}")
        if earlier:
            path, kind = earlier[0], None
        elif origin and origin.step:
            path, kind = Path(origin.path), ImportKind(is_trusted=origin.is_trusted)
        else:
            return Position()
        with as_refusal(f"reading {path}"):
            block = opening.read_block(path, kind)
        if not block and origin:  # Tenure did not write it, so the stream began anew there.
            return Position(origin.step, cursor=Cursor(start=origin.step))
        bookmarks.add(block.get("bookmarks", ()))
        return attrs.evolve(Position.from_block(block), stopping=False)


def _substitutes(folder: RunFolder) -> dict[tuple[int, int], int]:
    """Returns the indices that replaced bad samples, by the sample ID and the bad index."""
    events = (each for each in _events(folder, "substituted") if each["set"] is None)
    return {(each["id"], each["index"]): each["substitute"] for each in events}


def _events(folder: RunFolder, kind: str) -> Iterator[dict[str, Any]]:
    """Yields the events of one kind from all of a run's hosts."""
    for each in (folder, *folder.relatives()):
        for path in sorted(each.path.glob("events.jsonl*"), reverse=True):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):
                    if kind.encode() in line and (event := json.loads(line))["event"] == kind:
                        yield event


def _assignment(plan: Plan, start: Position) -> Assignment:
    """Returns an assignment that serves only to load samples, and so names no run."""
    spec = AttemptSpec(generation="", microbatch=plan.microbatch, start=start)
    return plan.assignment(Path(), {"id": ""}, spec)
