"""This module has what the layers for Hugging Face's Trainer and for Lightning have in common.

The engine resumes a framework's loop like any other, from the exact layer. A `Training` serves the
cases in which that cannot be done: another number of ranks, `--portable`, a run that an earlier
release stored, and an ended loop that is given more to do. It names the objects of the portable
layer, keeps the framework's counters there as `trainer`, and sets the loop to go on from those.

A `Training` changes nothing until the tracker watches. So every process has the same set-up, and
later snapshots hold all that was loaded.
"""

import abc
import contextlib
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, ClassVar

import torch
import wrapt

from tenure.job.notice import Notice
from tenure.scripts import moments
from tenure.scripts.stage import Stage
from tenure.state.objects import parameters_of

NAME = "trainer"
"""The name of the framework's counters in the portable layer."""

Call = Callable[[], Any]
"""The call that a wrapper stands in for, with its arguments."""

_unpinned: set[str] = set()
"""The whole batches that the run has yet to make a step with. Until then the ranks may change."""


class Training(abc.ABC):
    """One call of a framework's `train` or `fit`, from the first line of its training loop."""

    present: ClassVar["Training | None"] = None

    def __init__(self, stage: Stage, trainer: Any, objects: Mapping[str, Any]) -> None:
        self._stage, self._trainer = stage, trainer
        self._has_told_steps = False
        kept = stage.kept
        self._saved: dict[str, Any] | None = None
        """What `state_dict` has given at the snapshot, if that differs from what it gives now."""
        if kept.has_snapshot() and kept.course is None:
            self._saved = self._from_release(kept.saved_states())
        for name, each in {**objects, "parameters": _other_parameters(objects), NAME: self}.items():
            kept.add(name, each)
        kept.may_differ.add(NAME)
        kept.incomparable.add(NAME)  # It has times and paths.
        Training.present = self

    def state_dict(self) -> dict[str, Any]:
        """A standby has none, since no rehearsal could take back the times that are in it."""
        return {} if self._stage.is_standing_by else self._progress()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only notes the state, which is not needed if the exact layer is used."""
        self._saved = state

    def on_restored(self, frame: FrameType) -> None:  # noqa: B027
        """Mends what the exact layer has brought back, but is true only of the earlier process."""

    def resume(self, frame: FrameType) -> bool:
        """Sets the loop to go on from the saved counters. It returns false if it has none."""
        kept = self._stage.kept
        if kept.course is not None and kept.is_exact:
            return self._go_on(frame, self._saved or self.state_dict(), is_exact=True)
        if self._saved is None:
            return False
        self._load(self._saved)
        self._go_on(frame, self._saved, is_exact=False)
        return True

    def on_step_ending(self) -> None:
        """Fixes the whole batch, and tells the displays how long the run is."""
        while _unpinned:
            self._stage.pin(_unpinned.pop(), lambda: self._stage.ranks)
        if not self._has_told_steps and (left := self._steps_left()) is not None:
            self._stage.expect_steps(self._stage.step + 1 + max(left, 0))
        self._has_told_steps = True

    @abc.abstractmethod
    def _progress(self) -> dict[str, Any]:
        """Returns what the framework's own resume needs, but for the named objects."""

    @abc.abstractmethod
    def _from_release(self, states: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the counters that a snapshot of release 691b847 has under other names."""

    @abc.abstractmethod
    def _load(self, saved: dict[str, Any]) -> None:
        """Gives the framework its counters, and the callbacks their state."""

    @abc.abstractmethod
    def _go_on(self, frame: FrameType, saved: dict[str, Any], *, is_exact: bool) -> bool:
        """Makes the loop begin where it stood, and returns whether it has steps left."""

    @abc.abstractmethod
    def _steps_left(self) -> int | None: ...


def install() -> None:
    def forget(frame: FrameType) -> None:
        Training.present = None

    def on_restored(frame: FrameType) -> None:
        if Training.present:
            Training.present.on_restored(frame)

    def on_step_ending() -> None:
        if Training.present:
            Training.present.on_step_ending()

    moments.before_watch.insert(0, forget)
    moments.restored.append(on_restored)
    moments.step_ending.append(on_step_ending)
    moments.portable_resumers.append(
        lambda frame: Training.present is not None and Training.present.resume(frame)
    )


def wrap(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(stage, owner, call, *arguments)` stand in for a method, while a script runs.

    It waits until the module is imported. A function between the training loop and the step loop
    must not be wrapped, since the engine could not rebuild the wrapper's frame.
    """

    def dispatch(method: Any, owner: Any, args: Any, kwargs: Any) -> Any:
        if (stage := moments.stage()) is None:
            return method(*args, **kwargs)
        return wrapper(stage, owner, lambda: method(*args, **kwargs), *args, **kwargs)

    def on_import(imported: Any) -> None:
        with contextlib.suppress(AttributeError):  # Another version may not have the method.
            wrapt.wrap_function_wrapper(imported, name, dispatch)

    wrapt.register_post_import_hook(on_import, module)


def accumulation_for(stage: Stage, batch_size: int | None, accumulation: int) -> int:
    """Returns the accumulation that keeps the whole batch as it was on the first number of ranks.

    A script that divides its batch by the number of ranks sees to that itself. It asks with other
    numbers each time, and so gets its own accumulation back.
    """

    def first_ranks() -> int:
        if stage.kept.has_snapshot() and stage.kept.course is None:  # An earlier release stored it.
            return stage.first_ranks
        raise LookupError

    key = f"ranks for {accumulation} batches of {batch_size}"
    try:
        ranks: int = stage.pin(key, first_ranks)
    except LookupError:
        _unpinned.add(key)
        return accumulation
    batches = accumulation * ranks
    kept = max(1, round(batches / stage.ranks))
    if kept * stage.ranks != batches:
        stage.warn(
            f"a step had {batches} of the script's batches, which {stage.ranks} ranks cannot "
            f"share evenly, so it now has {kept * stage.ranks}; to keep the batch size, use a "
            f"number of ranks that divides {batches}"
        )
    return kept


def set_aside_tracker(stage: Stage, reporter: Any, stand_in: Callable[[], Any]) -> Any:
    """Returns what is to take the place of a callback or a logger that feeds an unknown tracker.

    Tenure cannot take back what such a tracker is sent. So no standby and no replay may use it.
    """
    name = type(reporter).__name__
    if stage.is_standing_by:
        stage.await_takeover(f"before it starts {name}")
    if stage.is_private:
        reporter = stand_in()
    elif stage.step:
        stage.warn(
            Notice(
                f"Tenure cannot resume the tracker behind {name}, so it may now begin a new run, "
                "and get some steps again; `--track` sends each step once to a tracker that "
                "Tenure knows"
            )
        )
    stage.kept.ignore(reporter)
    return reporter


def numbered(objects: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the objects by name. The second of a name is `NAME-1`, and so on."""
    named: dict[str, Any] = {}
    counts: dict[str, int] = {}
    for name, each in objects:
        count = counts[name] = counts.get(name, -1) + 1
        named[f"{name}-{count}" if count else name] = each
    return named


def _other_parameters(objects: Mapping[str, Any]) -> torch.nn.Module | None:
    """Returns the parameters that are trained outside the model, such as those of a loss."""
    known = set(map(id, objects["model"].parameters()))
    optimizers = (each for each in objects.values() if isinstance(each, torch.optim.Optimizer))
    trained = {id(each): each for optimizer in optimizers for each in parameters_of(optimizer)}
    others = [p for key, p in trained.items() if key not in known and type(p) is torch.nn.Parameter]
    return torch.nn.ParameterList(others) if others else None
