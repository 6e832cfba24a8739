"""Decides how long a run waits for lost hosts, and when it takes them in again.

The other hosts keep their samples and the snapshot in memory meanwhile. A host that is started
again gets the snapshot from them, so the run loses no more than it does to any other failure.
"""

from tenure.job.errors import FailureKind
from tenure.supervisor.policy.commands import Admit, Outbox
from tenure.supervisor.policy.events import HostsChanged
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.view import awaiting, name_hosts


class MissingHosts:
    """Knows which hosts are missing, and until when they may come back."""

    def __init__(self, out: Outbox, wait_s: float) -> None:
        self._out = out
        self._wait_s = wait_s
        self._hosts = HostsChanged()
        self._deadline_s: float | None = None
        self._has_newcomers = False

    @property
    def is_whole(self) -> bool:
        """Whether every host is there and has been admitted."""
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
        """Admits the hosts that are back, and returns a failure once the wait has run out.

        It is called only between attempts, and the time counts from the first call.
        """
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
        return Failure(name_hosts(absent), cause, kind=FailureKind.HOST, step=step)
