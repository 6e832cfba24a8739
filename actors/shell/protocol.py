"""This module has the question that the supervisor asks a shell actor, and the answer."""

import attrs

from tenure.actors.runtime.child import ActorType


@attrs.frozen
class Execute:
    """The supervisor asks for a command to be run. The answer is its `Executed`."""

    command: tuple[str, ...]
    input: bytes = b""
    """What the command finds on its standard input."""


@attrs.frozen
class Executed:
    """The command has ended."""

    status: int
    output: str
    """The end of what it wrote to standard output and standard error."""


SHELL = ActorType("tenure.actors.shell.actor:Shell", (Execute,))
