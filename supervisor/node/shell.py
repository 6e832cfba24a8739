"""Runs a command for the supervisor, which reaps every child of its own and so cannot wait."""

import subprocess

from tenure.actors.runtime.actor import Actor
from tenure.actors.sidecars import SHELL, Execute, Executed
from tenure.supervisor.node.context import Context

_SHOWN_BYTES = 1 << 12


class Shell(Actor):
    accepts = SHELL.accepts

    def receive(self, message: Execute) -> Executed:
        done = subprocess.run(
            message.command, input=message.input, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return Executed(done.returncode, done.stdout[-_SHOWN_BYTES:].decode(errors="replace"))


async def execute(context: Context, role: str, order: Execute, timeout_s: float) -> Executed:
    """Raises `ActorError`. Whatever the command has started ends with it."""
    child = context.start_own(context.seat(role), SHELL, lambda message: None)
    try:
        answer: Executed = await child.ask(order, timeout_s)
    finally:
        child.kill()
    return answer
