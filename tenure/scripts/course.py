"""This module follows a script through its set-up and its training loops.

A process with no snapshot tracks the state from the entry of each loop that may train, and drops
that again if the loop ends with no update. The first update makes it a *training loop*. From then
on each boundary commits a step, and the loop's end commits the last one.

A process with a snapshot knows its training loops. It runs the set-up as far as the first, and
restores the state there. If that loop had ended, the script goes on after it, towards the next.
Otherwise a `LoopResumption` runs it from the snapshot's boundary.

Invariants:
- At most one loop is the anchor. Any loop within it is part of a step.
- The engine's own work, which may call the user's code, is done with the hooks paused.
"""

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from tenure.actors.template.code import ModuleSource, importer
from tenure.files.guard import user_files
from tenure.job.errors import JobError
from tenure.scripts import layers, moments, updates
from tenure.scripts.engine import (
    ambient,
    compiling,
    exits,
    functions,
    hooks,
    libraries,
    limits,
    places,
    search,
)
from tenure.scripts.engine.frames import LOOP, OUTCOME, Anchor, ScriptScope, frames_down_to, where
from tenure.scripts.engine.places import Findings, ScriptPlace
from tenure.scripts.engine.resuming import LoopResumption
from tenure.scripts.engine.steps import StepFinder
from tenure.scripts.stage import Stage
from tenure.state import casts, ended_loops
from tenure.state.rehearsal import Rehearsal
from tenure.state.schema import EndedLoop
from tenure.state.tracking import code as sources
from tenure.state.tracking import interpreter, loader_workers
from tenure.state.tracking.savers.streams import count_streams

_MOST_UPDATES_IN_NO_LOOP = 12  # A few may be a warm-up, or a test of the model.
_NOT_EXACT = (
    "this restart is not exact: it goes on from the state dicts, by the framework's own resume, "
    "so the order of the data and the random draws may differ"
)

as_set_up = hooks.paused
"""Within this context no loop trains, whatever it does. It is for a framework's trial runs."""


@functools.cache
def prepare() -> None:
    """Makes this process, and its forks, able to run a script."""
    importer.compile = compiling.compile_module
    for module in libraries.FRAMEWORKS:
        libraries.follow(module)
    loader_workers.install()
    count_streams()
    updates.install()
    layers.install()
    os.register_at_fork(after_in_child=_leave_script)


def read_ahead(known: Iterable[ModuleSource]) -> None:
    """Compiles the user's modules in a template, so that no restart has to."""
    for source in known:
        with contextlib.suppress(SyntaxError, ValueError):  # The script will meet it again.
            compiling.compile_module(source.text, source.path)


def run_script(stage: Stage, run: Callable[[], object]) -> None:
    """Calls the function that runs the script, and returns if that has trained and ended well."""
    prepare()
    course = Course(stage, sys._getframe())
    moments.set_stage(stage)
    moments.announce(moments.script_began)
    hooks.listen(course)
    try:
        run()
    except SystemExit as exit:
        if exit.code:
            raise
    finally:
        hooks.listen(None)
    course.conclude()


def _leave_script() -> None:
    hooks.listen(None)
    moments.set_stage(None)


class _Awaited(NamedTuple):
    """A training loop of the snapshot's, which this process has yet to come to."""

    place: ScriptPlace
    ended: EndedLoop | None
    """Its last state, unless it is the loop that the snapshot itself was taken in."""


class _RehearsalOver(BaseException):
    """Takes a standby from its first boundary back to the training loop's entry."""


class Course:
    """The `LoopListener` that turns one rank's loops into calls of its `Stage`."""

    def __init__(self, stage: Stage, top: FrameType) -> None:
        self._stage = stage
        self._top = top
        self._search = search.LoopSearch(Findings.from_json(stage.first_loop))
        self._anchor: Anchor | None = None
        self._scope: ScriptScope
        self._steps: StepFinder
        self._awaited: collections.deque[_Awaited] = collections.deque()
        self._earlier: list[EndedLoop] = []
        self._updates_in_no_loop = 0
        self._is_standby = stage.is_standing_by
        """The process has begun as a standby, and has not yet come to the first training loop."""
        self._is_rehearsing = self._is_planned = self._is_restored = self._has_entered = False
        self._follows_ended_loop = False
        """The newest snapshot is the end of a loop, and is not among the `_earlier` yet."""
        self._fault: BaseException | None = None
        """What has broken off the training loop. The script may have caught it."""
        self._plan()

    def conclude(self) -> None:
        if self._fault:
            raise self._fault
        if self._is_standby:
            self._stage.abandon_standby(JobError("the script ended before its training loop"))
        if self._awaited:
            self._refuse_moved(self._awaited[0].place, "the script ended without coming to")
        if not self._has_entered and not self._is_restored:
            self._stage.refuse(
                "the script ended without an optimizer's step or a backward pass in any loop, so "
                "there is nothing to supervise; check its arguments, or run it with `python` if "
                "it does not train"
            )
        if not self._has_entered:  # Its loop had nothing left to do.
            self._enter()

    # What the script does

    def on_enter(self, frame: FrameType) -> bool:
        outer = self._anchor
        if outer and (outer.trains or self._is_rehearsing):
            return False
        entry = self._search.count_entry(frame)
        with self._at_work():
            self._plan()
            run = self._meet(frame, entry)
        return bool(run and run())

    def on_tick(self, frame: FrameType) -> None:
        if self._anchor is None or not self._steps.is_boundary(frame):
            return
        if self._is_rehearsing:
            self._end_rehearsal(self._anchor, frame)
        with self._at_work():
            self._commit(frame)
            self._stage.begin_step()
            self._move_on()

    def on_exhausted(self, frame: FrameType) -> None:
        if anchor := self._anchor_at(frame):
            anchor.ending = "exhausted"

    def on_returning(self, frame: FrameType, value: Any) -> None:
        if (anchor := self._anchor) and frame is anchor.running:
            anchor.ending, anchor.outcome = "return", value

    def on_leave(self, frame: FrameType) -> None:
        if self._anchor is None:
            return
        self._steps.on_left(frame)
        if (anchor := self._anchor_at(frame)) is None:
            return
        error = sys.exception() if sys.exception() is not anchor.handling else None
        with self._at_work():
            if anchor.trains and error and not exits.is_deliberate(error, anchor):
                self._fault = error
            elif anchor.trains:
                if error:
                    anchor.ending, anchor.outcome = "raise", error
                anchor.ending = anchor.ending or "break"
                self._commit(None)
                self._move_on()
                self._follows_ended_loop = True
            self._drop_anchor()

    def on_backward(self, frame: FrameType) -> None:
        if self._anchor:
            self._steps.on_backward(frame)

    def on_update(self, frame: FrameType, *, is_optimizers: bool) -> None:
        if self._fault:
            raise self._fault
        anchor = self._anchor
        if anchor is None or not hooks.is_scripts_thread():
            with self._at_work():
                return self._on_untracked_update(frame, is_optimizers)
        if not anchor.trains and not self._is_rehearsing:
            with self._at_work():
                self._begin_training(anchor)
        self._steps.on_update(frame)

    # Finding the training loop

    def _plan(self) -> None:
        """Reads which loops the snapshot has. A standby can do that only after its takeover."""
        kept = self._stage.kept
        if self._is_planned or self._stage.is_standing_by:
            return
        self._is_planned = True
        if course := kept.course:
            if course["earlier"] and not kept.is_exact:
                self._stage.refuse(_cannot_go_on("it is past the script's first training loop"))
            saved = [
                *((each["place"], each) for each in course["earlier"]),
                (course["place"], None),
            ]
            self._awaited += (_Awaited(ScriptPlace.from_json(text), ended) for text, ended in saved)
            self._search.follow(self._awaited[-1].place.followed)

    def _meet(self, frame: FrameType, entry: int) -> Callable[[], bool] | None:
        """Decides what a loop is. It may return a function that runs it in the frame's place."""
        if self._is_standby:
            if not _is_at(ScriptPlace.from_json(self._search.findings.first), frame, entry):
                return None
            return functools.partial(self._stand_by, self._watch(frame, entry))
        if self._awaited:
            if not _is_at(self._awaited[0].place, frame, entry):
                return None
            return self._restore(self._watch(frame, entry))
        if self._may_train(frame):
            return self._restore(self._watch(frame, entry))
        return None

    def _may_train(self, frame: FrameType) -> bool:
        if (module := sources.module_name(frame.f_globals)) in libraries.FRAMEWORKS:
            function = functions.function_of(frame)
            loop = function.loop_at(frame.f_lineno).node if function else None
            return libraries.is_frameworks_own(module, frame.f_code, loop)
        if self._stage.kept.has_snapshot() and self._stage.step:  # Only a framework can resume it.
            return False
        return self._search.may_train(frame, self._anchor, updates.has_optimizer())

    def _watch(self, frame: FrameType, entry: int) -> Anchor:
        """Makes the frame's loop the anchor, and tracks the state from here on."""
        kept, function = self._stage.kept, functions.function_of(frame)
        if function is None:
            raise JobError(
                f"the loop at {where(frame)} has no source that can be read; put it in a Python "
                "file, and do not run it with `exec`"
            )
        self._drop_anchor()
        loop = function.loop_at(frame.f_lineno)
        anchor = self._anchor = Anchor(frame, function, loop, entry, sys.exception())
        self._steps = StepFinder(anchor, self._stage.warn)
        place = anchor.place(self._search.findings.followed)
        self._scope = kept.scope = ScriptScope(
            anchor, kept, place, self._stage.ranks, self._earlier
        )
        try:
            moments.announce(moments.before_watch, frame)
            kept.watch()
        except JobError as error:
            if kept.has_snapshot() or self._is_standby:
                raise
            anchor.error = error
        return anchor

    def _drop_anchor(self) -> None:
        if anchor := self._anchor:
            self._search.on_dropped(anchor)
            self._steps.on_boundary()
            self._anchor = None
            del self._scope, self._steps
            self._stage.kept.unwatch()

    def _anchor_at(self, frame: FrameType) -> Anchor | None:
        anchor = self._anchor
        is_its = anchor and frame is anchor.running and frame.f_lineno == anchor.loop.node.lineno
        return anchor if is_its else None

    def _on_untracked_update(self, frame: FrameType, is_optimizers: bool) -> None:
        if not hooks.is_scripts_thread():
            raise JobError(
                "the script steps an optimizer in a thread of its own, where a restart could not "
                "go on; train in the main thread"
            )
        looping = search.looping_frames(frame, self._top)
        if not looping:
            self._updates_in_no_loop += is_optimizers
            if self._updates_in_no_loop > _MOST_UPDATES_IN_NO_LOOP:
                raise JobError(
                    "the script keeps stepping an optimizer outside any loop, where a restart "
                    "could not go on; train in a `for` or `while` statement"
                )
        elif self._is_standby:
            self._stage.abandon_standby(JobError("it trains before the run's training loop"))
        elif self._awaited:
            doing = f"the script trains at {where(looping[-1])} without having come to"
            self._refuse_moved(self._awaited[0].place, doing)
        elif self._stage.kept.has_snapshot() and self._stage.step:
            raise JobError(_cannot_go_on("the script's loop is its own"))
        else:
            self._stage.start_again(self._search.with_loops(looping).to_json())

    # Training

    def _begin_training(self, anchor: Anchor) -> None:
        if anchor.error:
            raise anchor.error
        moments.announce(moments.training_found)
        anchor.trains = True
        if not self._is_restored:
            self._is_restored = True
            self._stage.restore()
        if not self._has_entered:
            self._enter()
        if self._follows_ended_loop:
            self._follows_ended_loop = False
            self._earlier.append(ended_loops.copied_from(self._stage.newest_snapshot()))
        self._stage.begin_step()

    def _enter(self) -> None:
        self._has_entered = True
        first = self._earlier[0]["place"] if self._earlier else ""
        if not first and self._anchor:
            first = self._anchor.place(()).to_json()
        self._stage.enter(self._search.findings._replace(first=first).to_json())
        moments.announce(moments.entered)

    def _commit(self, leaf: FrameType | None) -> None:
        """Ends the step at a frame's boundary, or with None at the end of the training loop."""
        has_update = self._steps.has_update
        self._steps.on_boundary()
        moments.announce(moments.step_ending)
        self._scope.stand_at(leaf)
        self._stage.kept.on_step_ended()
        self._stage.end_step(ends_loop=leaf is None, has_update=has_update)

    def _move_on(self) -> None:
        self._scope.move_on()
        moments.announce(moments.step_ended)

    # Going on from a snapshot

    def _restore(self, anchor: Anchor) -> Callable[[], bool] | None:
        """Restores what is saved for this loop, if anything is. It may return how to go on."""
        kept = self._stage.kept
        awaited = self._awaited.popleft() if self._awaited else None
        if kept.has_snapshot():
            moments.announce(moments.training_found)
        if awaited and awaited.ended:
            kept.restore_ended_loop(awaited.ended)
            ambient.write(awaited.ended["random"], kept.own_gpu)
            self._earlier.append(awaited.ended)
            user_files.show_own_files()
            return self._go_on_after(anchor, awaited.place)
        if not kept.has_snapshot():
            return None
        course = kept.course if kept.is_exact else None
        self._is_restored = True
        self._stage.restore()
        if course is None or awaited is None:
            if self._stage.step and not self._is_resumed_by_framework(anchor):
                raise JobError(_cannot_go_on("the script's loop is its own"))
            moments.announce(moments.caught_up)
            return None
        ambient.write(course["random"], kept.own_gpu)
        if awaited.place.frames and casts.are_held():
            self._stage.warn(casts.STALE)
        moments.announce(moments.restored, anchor.frame)
        if awaited.place.frames:
            return self._resume(anchor, awaited.place, course["random"])
        return self._after_last_loop(anchor, awaited.place)

    def _resume(
        self, anchor: Anchor, place: ScriptPlace, random: dict[str, Any]
    ) -> Callable[[], bool]:
        def arrive(leaf: FrameType) -> None:
            with self._at_work():
                # A statement that has run again may have drawn.
                ambient.write(random, self._stage.kept.own_gpu)
                self._scope.stand_at(leaf)
                moments.announce(moments.caught_up)
                self._enter()
                self._stage.begin_step()
                self._scope.move_on()

        anchor.trains = True
        try:
            run = LoopResumption(anchor, arrive).run_from(place.frames, self._scope.saved)
        except LookupError as error:
            raise JobError(_cannot_resume(error)) from None
        return functools.partial(_run_copy, anchor, run)

    def _after_last_loop(self, anchor: Anchor, place: ScriptPlace) -> Callable[[], bool] | None:
        """Goes on after a loop that has ended, unless an edit has given it more to do."""
        moments.announce(moments.caught_up)
        if not self._stage.kept.is_same_code:
            loop: Any = anchor.loop.node
            scopes = anchor.function.namespace, interpreter.variables(anchor.frame)
            whole = limits.range_of(loop, *scopes) if place.ending == "exhausted" else None
            if whole and place.limit is not None and len(loop.orelse) == 1:
                done = len(range(whole.start, place.limit, whole.step))
                if rest := whole[done:]:
                    run = LoopResumption(anchor, _never).run_from_top(rest)
                    return functools.partial(_run_copy, anchor, run)
            if self._is_resumed_by_framework(anchor):
                return None
            if limits.would_go_on(loop, place.ending, *scopes):
                return None
        anchor.ending, anchor.outcome = place.ending, self._scope.saved[LOOP].get(OUTCOME)
        self._scope.stand_at(None)
        self._enter()
        self._follows_ended_loop = True
        return self._go_on_after(anchor, place)

    def _go_on_after(self, anchor: Anchor, place: ScriptPlace) -> Callable[[], bool]:
        outcome = self._scope.saved[LOOP].get(OUTCOME)
        anchor.trains = True
        self._drop_anchor()

        def end() -> bool:
            if place.ending == "raise":
                raise outcome
            hooks.results[:] = [outcome] if place.ending == "return" else []
            return True

        return end

    def _is_resumed_by_framework(self, anchor: Anchor) -> bool:
        is_resumed = any(resume(anchor.frame) for resume in moments.portable_resumers)
        kept = self._stage.kept
        if is_resumed and not (kept.course and kept.is_exact):
            self._stage.warn(_NOT_EXACT)
        return is_resumed

    # Standing by

    def _stand_by(self, anchor: Anchor) -> bool:
        """Rehearses a step if it may, waits for the takeover, and then goes on as any process."""
        self._is_standby = False
        rehearses = self._stage.agree_to_rehearse()
        if rehearses:
            self._rehearse(anchor)
        with self._at_work():
            self._stage.await_takeover("" if rehearses else "at the loop")
            self._plan()
            run = self._restore(anchor)
        return bool(run and run())

    def _rehearse(self, anchor: Anchor) -> None:
        kept = self._stage.kept
        try:
            with hooks.paused():
                rehearsal, random = Rehearsal(kept), ambient.read(kept.own_gpu)
            self._is_rehearsing = True
            with contextlib.suppress(_RehearsalOver):
                LoopResumption(anchor, _never).run_from_top()()
            self._is_rehearsing, anchor.ending, anchor.outcome = False, "", None
            self._steps.on_boundary()
            with hooks.paused():
                rehearsal.undo()
                moments.announce(moments.rehearsed)
                ambient.write(random, kept.own_gpu)
        except BaseException as error:
            self._stage.abandon_standby(error)

    def _end_rehearsal(self, anchor: Anchor, leaf: FrameType) -> None:
        if line := exits.cleans_up(frames_down_to(leaf, anchor.running), anchor):
            reason = f"leaving its rehearsal would run the handlers of the `try` at line {line}"
            self._stage.abandon_standby(JobError(reason))
        raise _RehearsalOver

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        """Pauses the hooks, and keeps a refusal from the script's own handlers."""
        try:
            with hooks.paused():
                yield
        except JobError as error:
            if self._stage.is_standing_by:
                self._stage.abandon_standby(error)
            self._stage.refuse(str(error))

    def _refuse_moved(self, place: ScriptPlace, doing: str) -> None:
        self._stage.refuse(_cannot_resume(f"{doing} {places.describe(place.loop)}"))


def _run_copy(anchor: Anchor, run: Callable[[], Any]) -> bool:
    """Runs the training loop in a copy of its frame, and tells the frame how to go on."""
    result = run()
    hooks.results[:] = [result] if anchor.ending == "return" else []
    return True


def _never(leaf: FrameType) -> None:
    raise RuntimeError("a loop that runs from its top has no boundary to arrive at")


def _is_at(place: ScriptPlace, frame: FrameType, entry: int) -> bool:
    try:
        return search.is_at(place, frame, entry)
    except LookupError as error:
        raise JobError(_cannot_resume(error)) from None


def _cannot_resume(reason: object) -> str:
    return (
        f"the script cannot go on where it was: {reason}. An edit may change what the loops do, "
        "but not which loops and calls lead to the optimizer's step; undo that edit, or start a "
        "new run with another --name"
    )


def _cannot_go_on(reason: str) -> str:
    return (
        f"the run cannot go on from its state dicts alone, since {reason}; continue it with the "
        "number of ranks that it had and without --portable, or begin a new run with --from"
    )
