"""The wait for hosts that were lost."""

from tenure.job.errors import Kind
from tenure.supervisor.policy.commands import Admit, Outbox
from tenure.supervisor.policy.events import HostsChanged
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.view import awaiting, name_hosts


class Absence:
    def __init__(self, out: Outbox, wait_s: float) -> None:
        self._out = out
        self._wait_s = wait_s
        self._hosts = HostsChanged()
        self._deadline_s: float | None = None
        self._has_newcomers = False

    @property
    def is_whole(self) -> bool:
        return not (self._hosts.absent or self._hosts.joining)

    def describe(self) -> str:
        if self._deadline_s is None or not self._hosts.absent:
            return ""
        return awaiting(self._hosts.absent, self._deadline_s - self._out.now_s)

    def on_changed(self, event: HostsChanged) -> None:
        self._hosts, self._has_newcomers = event, bool(event.joining)
        if self.is_whole:
            self._deadline_s = None

    def wait(self, step: int) -> Failure | None:
        """Between attempts. Returns the failure once the wait has run out."""
        absent, wait_s = self._hosts.absent, self._wait_s
        if self._deadline_s is None:
            self._deadline_s = self._out.now_s + wait_s
            if absent:
                message = (
                    f"waiting up to {wait_s:g} s for {name_hosts(absent)} to be started again; "
                    "the samples and the state stay in memory"
                )
                self._out.say("waiting", message, "yellow", hosts=list(absent), seconds=wait_s)
        if self._has_newcomers:
            self._has_newcomers = False
            self._out.append(Admit())
        if not absent or self._out.now_s < self._deadline_s:
            return None
        cause = f"it did not come back within {wait_s:g} s"
        return Failure(name_hosts(absent), cause, kind=Kind.HOST, step=step)
