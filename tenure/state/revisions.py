"""This module carries the loop's changes to the job's data to the workers and the collators.

A `DataLoader` forks its workers at the start of each epoch, so they see the dataset, the sampler
and the collate function as the loop has left them. Tenure's workers are no forks of the loop. So a
rank tracks its own copy of those objects with a `DataWatch`, and what it captures is a *revision*.
A new worker applies that to its copy with a `Reviser`. One that has loaded from another revision is
replaced, since its datasets may have cached what they made.

A revision has up to three parts, each from a tracker of its own, and each with all changes since
the objects were made. There is one for what the training data uses, one for the evaluation sets,
and one for `run.dataset`, which is tracked from the moment at which the loop first asks for it.

The rank's own copy comes back after a restart as all its other state does (see `kept`). A snapshot
also holds the revision that the present epoch is read from, which may be older than that copy.
"""

import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tenure.actors.runtime.descriptors import shared_memory
from tenure.actors.template.code import importer
from tenure.data.building import build
from tenure.data.bytecode import Uses, joined
from tenure.data.entropy import entropy
from tenure.data.generators import global_generators, preserved
from tenure.data.packing import Packed, fresh_bytes, unpack
from tenure.data.reach import Path, Reach, data_reach, is_code, looked_at, loop_reach
from tenure.data.revision import ORIGINAL, Revision
from tenure.job.declaration import Job, is_factory
from tenure.job.schedule import TRAINING
from tenure.state.data_parts import (
    DATASET,
    DataPart,
    TrackedGlobals,
    TrackedPart,
    mapped,
    root_of,
    spelt,
)
from tenure.state.dependencies import CollateState
from tenure.state.schema import SavedData
from tenure.state.tracking.values import ABSENT

_TRAINING, _EVALUATION = "training", "evaluation"
# An evaluation set may be a subset of the training set's parent, so `run.dataset` counts for both.
_PARTS_FOR = {True: (_TRAINING, DATASET), False: (_EVALUATION, DATASET)}


Parts = dict[str, DataPart]


class DataWatch:
    """Tracks what one rank's loop changes in the job's data, and holds the revisions in use."""

    def __init__(self, job: Job, warn: Callable[[str], None]) -> None:
        self.training = self.evaluation = ORIGINAL
        """The revisions that the present epoch and the present evaluation are read from."""
        self.on_dataset: Callable[[str, list[Any]], None] = lambda name, reached: None
        """Is told what the loop can reach through `run.dataset`, with a name for that root."""
        self.may_ask_for_dataset = False
        self.out_of_reach: list[Any] = []
        """The globals' values that only the data's code can get at, and so are not state."""
        self.collate: CollateState | None = None
        """What the job's `collate` depends on, if Tenure is to decide where that runs."""
        self._job = job
        self._warn = warn
        self._uses: Uses = None
        """What the loop's code does with `run.dataset`."""
        self._tracked: dict[str, TrackedPart] = {}
        self._dataset: Any = ABSENT
        self._reached_by_dataset: list[Any] = []
        self._packed: torch.Tensor | None = None
        """The contents of the training revision's memory."""
        self._had_dataset = False
        self._keys_as_built: dict[bool, str] = {}
        """For training and for evaluation, the key of what building `run.dataset` has changed.

        A function that builds a dataset may set a global. Each worker does that for itself.
        """

    @property
    def is_watching(self) -> bool:
        return bool(self._tracked)

    def begin(self) -> None:
        """Begins to track what the loop can reach of the data. Call it before `train`."""
        job, modules = self._job, _users_modules()
        if job.collate and job.collate_in is None:
            self.collate = CollateState.of(job.collate)
        data = {_TRAINING: data_reach(job, True), _EVALUATION: data_reach(job, False)}
        loop = loop_reach(job, modules, data.values())
        uses = loop.uses_of_attribute("dataset")
        self.may_ask_for_dataset, self._uses = bool(uses), joined(uses) if uses else None
        reached: set[int] = set()
        for name, reach in data.items():
            overlap = reach.shared_with(loop)
            reached |= overlap.ids
            variables = TrackedGlobals(reach)
            followed = [k for k, value in variables.values.items() if id(value) in overlap.ids]
            self._tracked[name] = TrackedPart.of_shared(overlap.roots, variables, followed)
        self.out_of_reach = [
            value
            for module in modules
            for value in vars(module).values()
            if any(value in each for each in data.values())
            and not (is_code(value) or id(value) in reached or value in loop)
        ]

    def dataset(self) -> Any:
        """Returns `run.dataset`. The first call builds it, and leaves the generators alone."""
        if self._dataset is ABSENT:
            may_change = self.is_watching and is_factory(self._job.data)
            sides = _PARTS_FOR.items() if may_change else ()
            unchanged = {side: names for side, names in sides if not self._capture(names)}
            with preserved(global_generators()), entropy.preserved():
                self._dataset = build(self._job, TRAINING)[0]
            attributes = looked_at(self._dataset, self._uses)
            if self.is_watching and attributes != {}:
                self._track_dataset(list(attributes or ()))
            for side, names in unchanged.items():
                self._keys_as_built[side] = _key_of(self._capture(names), side)
        return self._dataset

    def roots(self) -> dict[str, Any]:
        """Returns the data that the loop can reach, which is part of its state."""
        sides = ((name, self._tracked.get(name)) for name in (_TRAINING, _EVALUATION))
        roots = {f"{name} data": spelt(each.shared) for name, each in sides if each and each.shared}
        return roots | {DATASET: self._reached_by_dataset} if self._reached_by_dataset else roots

    @property
    def tracked_dataset(self) -> Any:
        """`run.dataset` if the loop may have changed it, and otherwise None."""
        return self._dataset if DATASET in self._tracked else None

    def compare(self, is_training: bool) -> tuple[str, Callable[[], torch.Tensor]]:
        """Returns the key that a revision of the present data has, for training or for evaluation.

        It also returns a function that packs that revision, which is needed only if the key is new.
        """
        parts = self._capture(_PARTS_FOR[is_training])
        key = _key_of(parts, is_training)
        if key == self._keys_as_built.get(is_training):
            key = ""
        if key:
            self._warn_of_left_out(_PARTS_FOR[is_training])

        def pack() -> torch.Tensor:
            others = self._capture(self._tracked.keys() - _PARTS_FOR[is_training])
            packed = Packed(parts | others)
            data = fresh_bytes(packed.size_bytes)
            packed.write(data.data)
            return torch.from_numpy(data)

        return key, pack

    def adopt(self, is_training: bool, packed: torch.Tensor | None) -> None:
        """Goes over to a revision that some rank has packed, or back to the data as it is built."""
        revision = ORIGINAL
        if packed is not None:
            descriptor = shared_memory("revision")
            with open(descriptor.fileno(), "wb", closefd=False) as file:
                file.write(packed.numpy().data)
            packed = mapped(descriptor)
            revision = Revision(_key_of(unpack(packed.numpy()), is_training), descriptor)
        if is_training:
            self.training, self._packed = revision, packed
        else:
            self.evaluation = revision

    def saved(self) -> SavedData | None:
        """Returns what a snapshot must hold, which is nothing for most jobs."""
        saved = SavedData(revision=self._packed, has_dataset=DATASET in self._tracked)
        return saved if self._packed is not None or saved["has_dataset"] else None

    def open(self, saved: SavedData | None) -> None:
        """Takes on the revision of a snapshot."""
        self._had_dataset = saved is not None and saved["has_dataset"]
        self.adopt(is_training=True, packed=saved["revision"] if saved else None)

    def prepare_restore(self) -> None:
        """Builds `run.dataset` if the snapshot may have changes to it."""
        if self._had_dataset:
            self.dataset()

    def _track_dataset(self, attributes: list[str]) -> None:
        shared = self._tracked[_TRAINING].shared
        self._tracked[DATASET] = TrackedPart.of_dataset(self._dataset, shared, attributes)
        root = root_of(self._dataset, attributes)
        reach = Reach({DATASET: root})
        self._reached_by_dataset = [root, *(each for each in self.out_of_reach if each in reach)]
        self.out_of_reach = [each for each in self.out_of_reach if each not in reach]
        self.on_dataset(DATASET, self._reached_by_dataset)

    def _capture(self, names: Iterable[str]) -> Parts:
        tracked = {name: self._tracked[name] for name in sorted(names) if name in self._tracked}
        parts = {name: part for name, each in tracked.items() if (part := each.capture())}
        # A new transform may read globals that no code of the data has read so far.
        for name in tracked.keys() - {DATASET} if parts else ():
            reach = data_reach(self._job, name == _TRAINING)
            if self._dataset is not ABSENT and name == _TRAINING:
                reach.extend({DATASET: self._dataset})
            if tracked[name].globals.add(reach) and (part := tracked[name].capture()):
                parts[name] = part
        return parts

    def _warn_of_left_out(self, names: Iterable[str]) -> None:
        for name in filter(self._tracked.__contains__, names):
            for path in self._tracked[name].tracker.left_out:
                self._warn(
                    f"the loop has changed the data, but {path} does not pickle, so the loading "
                    "workers go on with their own; if they need its change, make it pickle"
                )


class Reviser:
    """Applies a revision in a process that has imported the job, and has not used its data yet.

    Make it before the datasets are built, since that may change what it has to find. `warn` is told
    of changes that do not fit, as may happen once the code has been replaced.
    """

    def __init__(self, job: Job, revision: Revision, warn: Callable[[str], None]) -> None:
        self._parts: Parts = unpack(mapped(revision.memory).numpy()) if revision.memory else {}
        self._warn = warn
        self._waiting: list[tuple[TrackedPart, DataPart]] = []
        self._held: dict[Path, Any] = {}
        for name, part in self._parts.items():
            reach = data_reach(job, name != _EVALUATION)
            found = reach.by_path()
            shared = {path: found[path] for path in part["roots"] if path in found}
            if name == DATASET:
                self._held = shared
            else:
                self._waiting.append(
                    (TrackedPart.of_shared(shared, TrackedGlobals(reach), part["followed"]), part)
                )

    def gives(self, revision: Revision | None, is_training: bool) -> bool:
        """Says whether this revision is as good as that one, for training or for evaluation."""
        return _key_of(self._parts, is_training) == (revision.key if revision else "")

    def revise_job(self) -> None:
        """Changes the objects that the import has made."""
        while self._waiting:
            self._restore(*self._waiting.pop())

    def revised(self, dataset: Any) -> Any:
        """Changes a copy of the training set as the loop has changed `run.dataset`."""
        if part := self._parts.get(DATASET):
            self._restore(TrackedPart.of_dataset(dataset, self._held, part["followed"]), part)
        return dataset

    def _restore(self, tracked: "TrackedPart", part: DataPart) -> None:
        for misfit in tracked.restore(part):
            self._warn(
                "a change that the loop made to the data has not reached the loading workers, "
                f"since it no longer fits the code: {misfit}"
            )


def _key_of(parts: Parts, is_training: bool) -> str:
    return "".join(parts[name]["key"] for name in _PARTS_FOR[is_training] if name in parts)


def _users_modules() -> list[types.ModuleType]:
    return [sys.modules[name] for name in sorted(importer.sources.keys() & sys.modules.keys())]
