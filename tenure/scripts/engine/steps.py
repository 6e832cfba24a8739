"""This module decides where a step ends, from the loops that are open at its update.

The *step loop* is the innermost loop around both the update and the backward pass before it. So a
loop over microbatches, or over two optimizers, does not cut a step in two. The step ends at the
next top of the body of that loop, or of any loop around it.

A snapshot can be taken there only if every frame on the way can be rebuilt. If one cannot, the
loops below it do not count, and the steps are longer.
"""

import itertools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

from tenure.scripts.engine import functions, hooks, rebuilding
from tenure.scripts.engine.frames import Anchor, callers_of, frames_down_to, where
from tenure.scripts.engine.functions import Site


class OpenLoop(NamedTuple):
    frame: FrameType
    site: Site


def open_loops(frame: FrameType, top: FrameType | None = None) -> list[OpenLoop]:
    """Returns the instrumented loops around a frame, from the outermost or from `top` inwards."""
    found: list[OpenLoop] = []
    for each in itertools.chain([frame], callers_of(frame)):
        if functions.is_instrumented(each) and (standing := functions.standing_of(each)):
            found += (OpenLoop(each, site) for site in reversed(standing.loops))
        if each is top:
            break
    return found[::-1]


class StepFinder:
    """Knows at which loops the present step would end. It holds no frame, only their `id`s."""

    def __init__(self, anchor: Anchor, warn: Callable[[str], None]) -> None:
        self.has_update = False
        """Whether there has been an update since the last boundary."""
        self._anchor = anchor
        self._warn = warn
        self._due: set[tuple[int, int]] = set()
        self._around_backward: list[Site] | None = None
        """The loops around the last backward pass, unless an update has followed it."""
        self._obstacles: dict[tuple[int, int, int], str | None] = {}

    def on_backward(self, frame: FrameType) -> None:
        self._around_backward = [each.site for each in open_loops(frame, self._anchor.running)]

    def on_update(self, frame: FrameType) -> None:
        around, self._around_backward = self._around_backward, None
        if around is None and self._due:  # It is a second optimizer's part of the same update.
            return
        self.has_update = True
        loops = open_loops(frame, self._anchor.running)
        if around:
            nodes = {site.node for site in around}
            loops = [each for each in loops if each.site.node in nodes] or loops[:1]
        self._due.update((id(each), site.node.lineno) for each, site in self._reachable(loops))
        hooks.is_due = True

    def is_boundary(self, frame: FrameType) -> bool:
        """Says whether the step ends at this frame, which is at the top of a loop's body."""
        return (id(frame), frame.f_lineno) in self._due

    def on_left(self, frame: FrameType) -> None:
        """Forgets a frame's loops, since another frame may get its `id`."""
        if self._due:
            self._due = {each for each in self._due if each[0] != id(frame)}

    def on_boundary(self) -> None:
        self._due.clear()
        self.has_update = hooks.is_due = False

    def _reachable(self, loops: list[OpenLoop]) -> Iterator[OpenLoop]:
        frames = frames_down_to(loops[-1].frame, self._anchor.running) if loops else []
        for frame, callee in zip(frames, [*frames[1:], None], strict=False):
            for loop in (each for each in loops if each.frame is frame):
                if self._is_blocked(frame, None, loop.site):
                    return
                yield loop
            if callee and self._is_blocked(frame, callee, None):
                return

    def _is_blocked(self, frame: FrameType, callee: FrameType | None, loop: Site | None) -> bool:
        key = id(frame.f_code), frame.f_lasti, id(callee.f_code if callee else loop and loop.node)
        if key not in self._obstacles:
            self._obstacles[key] = obstacle = self._obstacle(frame, callee, loop)
            if obstacle:
                self._warn(
                    f"{where(frame)} {obstacle}, so a restart cannot go on within that call: all "
                    "that it trains counts as one step, which a restart repeats; give the call a "
                    "statement of its own, in a plain function"
                )
        return self._obstacles[key] is not None

    def _obstacle(
        self, frame: FrameType, callee: FrameType | None, loop: Site | None
    ) -> str | None:
        if (standing := functions.standing_of(frame)) is None:
            return "is in a generator or a comprehension, or has no source"
        site = loop or standing.call
        if site and frame is self._anchor.running:
            site = site.within(self._anchor.loop)
        if callee:
            return rebuilding.obstacle(site, callee.f_code)
        return site and rebuilding.obstacle_around(site)
