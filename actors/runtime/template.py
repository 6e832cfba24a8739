"""An actor that does the slow imports once, so that others can start as forks of it."""

import contextlib
import gc
import os
from typing import Any, ClassVar

import attrs

from tenure.actors.runtime.actor import Actor
from tenure.actors.runtime.descriptors import open_descriptors
from tenure.actors.runtime.link import Accepts
from tenure.actors.runtime.startup import ProcessSetup, fork


@attrs.frozen
class Fork:
    birth: ProcessSetup


class Template(Actor):
    accepts: ClassVar[Accepts] = (Fork,)

    def __init__(self) -> None:
        before = open_descriptors()
        self._inherited = self._mailroom.inherited
        self.prepare()
        self._bequeath(before)

    def _bequeath(self, before: frozenset[int]) -> None:
        """Leaves the forks what has been loaded and opened since these descriptors were open."""
        self._inherited |= open_descriptors() - before
        gc.freeze()  # A collection in a fork would copy every page that holds an object.

    def prepare(self) -> None:
        """Loads what the forks are to find in place. Files opened here stay open in them."""

    def receive(self, message: Any) -> None:
        go_between = fork(message.birth, self._inherited)
        with contextlib.suppress(ChildProcessError):  # What we prepared may ignore SIGCHLD.
            os.waitpid(go_between, 0)
