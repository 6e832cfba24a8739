"""Talks to a run through its control socket. The commands and the dashboard use this too."""

import asyncio
import contextlib
import json
import os
import select
import socket
import time
import warnings
from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from tenure.supervisor.policy.commands import ENDED, RunState
from tenure.supervisor.records.finding import find_run
from tenure.supervisor.records.folder import RunFolder, read_json
from tenure.supervisor.records.last_status import last_status
from tenure.supervisor.reports import Report, read_report

_LOG_TAIL_BYTES = 1 << 16


class RequestFailed(RuntimeError):
    """A request was refused or failed. `detail` has the job's traceback, if there is one."""

    def __init__(
        self, reason: str, detail: str = "", exit_status: int = 1, report: Report | None = None
    ) -> None:
        super().__init__(reason)
        self.detail = detail
        self.exit_status = exit_status
        self.report = report


def _parse_report(value: object) -> Report | None:
    try:
        return Report.from_json(value)
    except Exception:
        warnings.warn("dropped an unreadable report from the run", stacklevel=2)
        return None


class Request:
    """A request that has been sent. Wait for it, poll it, await it, or iterate over its progress.

    Each way ends with `report` set. If the request failed, each then raises `RequestFailed`.
    """

    def __init__(self, connection: socket.socket, request: dict[str, Any]) -> None:
        self.progress: list[str] = []
        self.result: dict[str, Any] | None = None
        self.report: Report | None = None
        """The consumer incarnations that it ended or left running, and the run's totals."""
        self.done = False
        self._error: RequestFailed | None = None
        self._buffer = bytearray()
        self._connection = connection
        self._is_unannounced = request.get("request") == "replace"
        try:
            connection.sendall(json.dumps(request).encode() + b"\n")
        except OSError:
            self._absorb(b"")

    def poll(self) -> dict[str, Any] | None:
        """The result, or None if there is none yet."""
        while self._advance(0):
            pass
        return self._outcome() if self.done else None

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """The result. After a `TimeoutError` the request goes on, and can be waited for again."""
        deadline_s = None if timeout is None else time.monotonic() + timeout
        while not self.done:
            if not self._advance(None if deadline_s is None else deadline_s - time.monotonic()):
                raise TimeoutError(f"the run did not answer within {timeout:g} s")
        return self._outcome()

    def __iter__(self) -> Iterator[str]:
        seen = 0
        while seen < len(self.progress) or not self.done:
            if seen == len(self.progress):
                self._advance(None)
            else:
                seen += 1
                yield self.progress[seen - 1]
        self._outcome()

    async def __aiter__(self) -> AsyncIterator[str]:
        seen, loop = 0, asyncio.get_running_loop()
        while seen < len(self.progress) or not self.done:
            if seen < len(self.progress):
                seen += 1
                yield self.progress[seen - 1]
            elif not self._advance(0):
                readable = asyncio.Event()
                with self._connection.dup() as watched:  # Another task may be awaiting this too.
                    loop.add_reader(watched, readable.set)
                    try:
                        await readable.wait()
                    finally:
                        loop.remove_reader(watched)
        self._outcome()

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        async def finish() -> dict[str, Any]:
            async for _ in self:
                pass
            return self._outcome()

        return finish().__await__()

    def __del__(self) -> None:
        self._connection.close()

    def _advance(self, timeout_s: float | None) -> bool:
        """Reads once. Returns False if there was nothing to read in time."""
        if self.done:
            return False
        if self._is_unannounced:  # From now on, our leaving means that it is no longer wanted.
            self._is_unannounced = False
            with contextlib.suppress(OSError):
                self._connection.sendall(b'{"waiting": true}\n')
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        if not poller.poll(None if timeout_s is None else max(timeout_s, 0) * 1000):
            return False
        try:
            self._absorb(self._connection.recv(1 << 18))
        except OSError:
            self._absorb(b"")
        return True

    def _absorb(self, data: bytes) -> None:
        self._buffer += data
        *lines, self._buffer = self._buffer.split(b"\n")
        replies = [json.loads(line) for line in lines]
        if not data:
            replies = [{"error": "the run ended before it answered"}]
        for reply in replies:
            if "progress" in reply:
                self.progress.append(reply["progress"])
                continue
            if "report" in reply:
                self.report = _parse_report(reply["report"])
            if "error" in reply:
                detail, status = reply.get("detail", ""), reply.get("status", 1)
                self._error = RequestFailed(reply["error"], detail, status, self.report)
            self.result, self.done = reply.get("result"), True
            self._connection.close()

    def _outcome(self) -> dict[str, Any]:
        if self._error:
            raise self._error
        return self.result or {}


class Client:
    """A handle on a run folder. It holds no connection, so it outlives the run's restarts."""

    def __init__(self, folder: RunFolder) -> None:
        self.dir: Path = folder.path
        self._folder = folder
        self._last: Request | None = None

    @property
    def live(self) -> bool:
        return self._folder.is_live()

    @property
    def last_report(self) -> Report | None:
        """The report of the latest request; None until that has ended."""
        if self._last is None:
            return None
        with contextlib.suppress(RequestFailed):
            self._last.poll()
        return self._last.report

    def status(self, timeout: float = 30.0) -> dict[str, Any]:
        """What `tenure status --json` prints. For a run that has ended, its last state."""
        status = self._look("status", timeout)
        if status is not None:
            return {**status, "live": True}
        if (status := last_status(self._folder)) is None:
            raise RequestFailed(f"the run in {self.dir} has not started")
        return status

    def history(self, timeout: float = 30.0) -> dict[str, Any]:
        """Bounded curves of the logged numbers and of throughput, with restarts marked."""
        if (history := self._look("history", timeout)) is None:
            self.status()  # It raises if there is no run.
        return history or dict((read_json(self._folder.status) or {}).get("history", {}))

    def report(self) -> Report:
        """Every consumer incarnation so far, and the run's totals."""
        live = _parse_report(self._look("report", 30) or {}) or Report()
        report = read_report(self._folder.reports)
        ended = {(cost.actor, cost.incarnation, cost.pid) for cost in report.incarnations}
        for cost in live.incarnations:
            if (cost.actor, cost.incarnation, cost.pid) not in ended:
                report.incarnations.append(cost)
                report.totals.add(cost)
        return report

    def stack(self, actor: str | None = None) -> dict[str, str]:
        """The present Python stack of one actor, or of each, by name."""
        return self._send({"request": "stack", "actor": actor}).wait(30)

    def last_exit(self, actor: str) -> dict[str, str | None]:
        """The `cause` of the actor's last exit, and its traceback or stack as `detail`."""
        return self._send({"request": "actor", "actor": actor}).wait(30)

    def log(self, actor: str) -> str:
        """The end of an actor's output."""
        try:
            with open(self._folder.logs / f"{actor}.log", "rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
                return file.read().decode(errors="replace")
        except FileNotFoundError:
            return ""

    def replace(
        self,
        *,
        job: str | os.PathLike[str] | None = None,
        args: Sequence[str] | None = None,
        microbatch: int | None = None,
        ranks: int | None = None,
        data: bool = False,
        policy: Sequence[str] = (),
    ) -> Request:
        """Each of `policy` is `NAME=VALUE`, as on the command line."""
        if isinstance(args, str):
            raise TypeError(f"args is a list of arguments, such as {args.split()}")
        return self._request(
            "replace",
            job=None if job is None else os.path.abspath(job),
            args=None if args is None else list(map(str, args)),
            microbatch=microbatch,
            ranks=ranks,
            data=data,
            policy=list(policy),
        )

    def workers(self, count: int) -> Request:
        return self._request("workers", count=count)

    def pause(self) -> Request:
        return self._request("pause")

    def resume(self) -> Request:
        return self._request("resume")

    def checkpoint(self, to: str | os.PathLike[str] | None = None) -> Request:
        """With `to`, it is written to that file and not to the run folder."""
        return self._request("checkpoint", to=None if to is None else os.path.abspath(to))

    def rewind(self, step: int, skip: Sequence[str] = ()) -> Request:
        """Each of `skip` is `A-B`, as on the command line."""
        return self._request(
            "rewind", step=step, skip=[skip] if isinstance(skip, str) else list(skip)
        )

    def profile(self, steps: int = 5) -> Request:
        """The result has the trace's `path`, and a `table` of the top operations."""
        return self._request("profile", steps=steps)

    def restart(self, actor: str) -> Request:
        """Kills an actor, which then restarts as after any death, without spending a retry."""
        return self._request("restart", actor=actor)

    def stop(self) -> Request:
        return self._request("stop")

    def _request(self, name: str, **fields: Any) -> Request:
        self._last = None
        self._last = self._send({"request": name, **fields})
        return self._last

    def _send(self, request: dict[str, Any]) -> Request:
        if (connection := self._folder.dial()) is None:
            status = last_status(self._folder) or {"state": RunState.FAILED}
            if status["state"] not in ENDED:
                raise RequestFailed(f"the run in {self.dir} is on {status['host']}; ask it there")
            raise RequestFailed(f"no run is live in {self.dir}")
        return Request(connection, request)

    def _look(self, name: str, timeout_s: float) -> dict[str, Any] | None:
        try:
            return self._send({"request": name}).wait(timeout_s)
        except RequestFailed:
            return None


def connect(run_dir: str | os.PathLike[str] | None = None) -> Client:
    """A client for the run in `run_dir`, or for the one live run."""
    return Client(find_run(run_dir))
