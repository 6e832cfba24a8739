"""This module runs commands on the supervisor's behalf.

The supervisor cannot use `subprocess` itself: it reaps every child that it has, so `subprocess`
would never see the command's exit status.
"""

import subprocess

from tenure.actors.runtime.actor import Actor
from tenure.actors.shell.protocol import SHELL, Execute, Executed

_KEPT_OUTPUT_BYTES = 1 << 12


class Shell(Actor):
    """A `Shell` runs a command to its end, and answers with the status and the last output."""

    accepts = SHELL.accepts

    def receive(self, message: Execute) -> Executed:
        done = subprocess.run(
            message.command, input=message.input, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return Executed(done.returncode, done.stdout[-_KEPT_OUTPUT_BYTES:].decode(errors="replace"))
