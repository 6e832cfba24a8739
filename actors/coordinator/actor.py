"""The rank coordinator: the coordinator and its pipes.

Snapshots and their acknowledgements pass through here, so that the supervisor and the ledger each
hear of a commit before they hear of the snapshot that covers it.
"""

import time
from typing import Any

from ..ledger.protocol import Committed, Covered
from ..messages import CONSUMER, COORDINATOR, LEDGER, Disband, Form, Snapshotted
from ..runtime.actor import Actor
from ..runtime.link import Link
from .machine import Coordinator
from .protocol import Agreed

_QUICK_S = 0.002
_LONGEST_NAP_S = 0.005


class RankCoordinator(Actor):
    accepts = COORDINATOR.accepts

    def __init__(self) -> None:
        self._machine: Coordinator | None = None
        self._ranks: list[Link] = []
        self._slack_steps = self._agreed = 0
        self._round_s = 0.0

    def receive(self, message: Any) -> None:
        mailroom = self._mailroom
        if isinstance(message, Form):
            self._machine = Coordinator(message.term, len(message.ranks), message.position)
            self._slack_steps = message.slack_steps if len(message.ranks) == 1 else 0
            self._ledger = mailroom.connect("the ledger", message.ledger, LEDGER.accepts)
            self._ranks = [mailroom.connect("a rank", e, CONSUMER.accepts) for e in message.ranks]
        elif self._machine is None:
            return  # Late news of a term that is over.
        elif isinstance(message, Snapshotted):
            mailroom.post(mailroom.parent, message)
        elif isinstance(message, Covered):
            mailroom.post(self._ledger, message)
        elif isinstance(message, Disband):
            for link in self._ranks:
                for last_word in mailroom.disconnect(link):
                    self.receive(last_word)
            mailroom.disconnect(self._ledger)
            self._machine = None
        else:
            self._apply(self._machine, message)

    def _between_rounds(self) -> None:
        """Lets a lone rank's very quick steps gather in the pipe, where they are just as safe.

        Waking three processes for each one would cost more than the step itself.
        """
        if not self._agreed:
            return
        now_s = time.monotonic()
        step_s = (now_s - self._round_s) / self._agreed
        self._round_s, self._agreed = now_s, 0
        if step_s < _QUICK_S and self._slack_steps >= 16:
            time.sleep(min(step_s * self._slack_steps / 4, _LONGEST_NAP_S))

    def _apply(self, machine: Coordinator, event: Any) -> None:
        mailroom = self._mailroom
        for command in machine.handle(event):
            if not isinstance(command, Agreed) or machine.ranks > 1:
                for link in self._ranks:
                    mailroom.post(link, command)
            if isinstance(command, Agreed):
                position = command.position
                self._agreed += 1
                if not command.evaluation:
                    commit = Committed(machine.term, position.step, position.stopping)
                    mailroom.post(self._ledger, commit)
                mailroom.post(mailroom.parent, command)
