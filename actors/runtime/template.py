"""This module has the template: an actor that does slow imports once, for its forks to share."""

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
    """The supervisor tells a template to fork. The new process reports on its own pipe."""

    setup: ProcessSetup


class Template(Actor):
    """A `Template` runs `prepare` once, and then forks a new process for each `Fork`."""

    accepts: ClassVar[Accepts] = (Fork,)

    def __init__(self) -> None:
        before = open_descriptors()
        self._inherited = self._mailbox.inherited
        self.prepare()
        self._share_with_forks(before)

    def _share_with_forks(self, before: frozenset[int]) -> None:
        """Lets the forks keep all that has been loaded, and opened since `before` was listed."""
        self._inherited |= open_descriptors() - before
        gc.freeze()  # A collection in a fork would copy every page that holds an object.

    def prepare(self) -> None:
        """Loads what the forks are to find in place. Files opened here stay open in them."""

    def receive(self, message: Any) -> None:
        intermediate_pid = fork(message.setup, self._inherited)
        with contextlib.suppress(ChildProcessError):  # What we prepared may ignore SIGCHLD.
            os.waitpid(intermediate_pid, 0)
