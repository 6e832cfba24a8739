"""The ledger's process, which gives the pure `Ledger` its pipes and a clock."""

import time
from typing import Any

from tenure.actors.ledger.machine import Ledger, Rules
from tenure.actors.ledger.portion import PortionLedger, by_id
from tenure.actors.ledger.protocol import (
    LEDGER,
    AddWorker,
    Advance,
    Grant,
    Inspect,
    Load,
    ResetFrontier,
    WorkerAdded,
    WorkerLost,
)
from tenure.actors.ledger.view import view
from tenure.actors.runtime.actor import Actor
from tenure.actors.runtime.link import Link
from tenure.job.schedule import Portion


class LedgerActor(Actor):
    """Passes each message to the ledger, and posts the commands that follow to their receivers.

    It outlives the consumers. Each attempt brings pipes of its own and closes the last one's, so
    that no late message can reach the next attempt.
    """

    accepts = LEDGER.accepts

    def __init__(self, rules: Rules, portion: Portion) -> None:
        self._ledger = Ledger(rules) if portion.is_whole else PortionLedger(rules, portion)
        self._portion = portion
        self._workers: dict[int, Link] = {}
        self._readers: dict[int, Link] = {}
        self._attempt_links: list[Link] = []

    def receive(self, message: Any) -> object:
        mailbox = self._mailbox
        match message:
            case Inspect():
                return by_id(view(self._ledger, time.monotonic()), self._portion)
            case AddWorker(worker, index, end):
                self._workers[worker] = mailbox.connect("a worker", end, (Load, Advance))
                self._apply(WorkerAdded(worker, index))
            case WorkerLost(worker):
                if worker in self._workers:
                    # What it had finished before it died counts, and need not be loaded again.
                    for loaded in mailbox.disconnect(self._workers[worker]):
                        self._apply(loaded)
                    self._apply(message)
                    del self._workers[worker]
            case ResetFrontier(event, coordinator, readers):
                for link in self._attempt_links:
                    mailbox.disconnect(link)
                self._readers = {
                    rank: mailbox.connect("a rank", end, (Grant,)) for rank, end in readers.items()
                }
                commits = mailbox.connect("coordinator", coordinator)
                self._attempt_links = [*self._readers.values(), commits]
                self._apply(event)
            case _:
                self._apply(message)
        return None

    def _apply(self, event: Any) -> None:
        for command in self._ledger.handle(event, time.monotonic()):
            if isinstance(command, Load | Advance):
                self._mailbox.post(self._workers[command.worker], command)
            elif isinstance(command, Grant):
                self._mailbox.post(self._readers[command.reader], command)
            else:
                self._mailbox.post(self._mailbox.parent, command)
