"""This module is the Python client of a run. The commands and the dashboard use it too.

Each request opens a connection of its own to the control socket in the run folder, and sends one
line of JSON. The supervisor replies with any number of progress lines, and then one line with the
result or the error. Questions about a run that has ended are answered from its folder.
"""

import asyncio
import contextlib
import json
import os
import select
import socket
import time
import warnings
from collections.abc import AsyncIterator, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tenure.supervisor.policy.commands import ENDED, RunState
from tenure.supervisor.records.finding import find_run
from tenure.supervisor.records.folder import RunFolder, read_json
from tenure.supervisor.records.last_status import last_status
from tenure.supervisor.reports import Report, read_report

_LOG_TAIL_BYTES = 1 << 16


class RequestFailed(RuntimeError):
    """The run refused a request, could not carry it out, or was not there to take it.

    Attributes:
        detail: The job's traceback, or "" if there is none.
        exit_status: What a command exits with: 2 if the request was malformed, and otherwise 1.
        report: The request's `Report`, if the run sent one.
    """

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
    """A `Request` has been sent to a run, and its answer may still be to come.

    `Client`'s methods return one. There are several ways to follow it:

    ```python
    result = request.wait()  # Or: await request
    result = request.poll()  # None until there is a result.
    for update in request:  # Or: async for
        print(update)
    ```

    Each way ends with `report` set. If the request failed, each then raises `RequestFailed`.

    Keep the `Request` of a `replace` until it has ended. Its connection closes when the object is
    collected, and the run then abandons a replacement that you had waited for or polled. If you
    never had, it goes ahead, and is abandoned only if its import, or its attempt at a first step,
    lasts 60 s.

    Attributes:
        progress: The updates that have arrived so far.
        result: The answer, once it has come. Its `message` is what the command would print.
        report: The consumer incarnations that the request ended or left running, and the run's
            totals.
        done: Whether the result or an error has been read.
    """

    def __init__(self, connection: socket.socket, request: dict[str, Any]) -> None:
        self.progress: list[str] = []
        self.result: dict[str, Any] | None = None
        self.report: Report | None = None
        self.done = False
        self._error: RequestFailed | None = None
        self._buffer = bytearray()
        self._connection = connection
        self._must_announce_waiting = request.get("request") == "replace"
        try:
            connection.sendall(json.dumps(request).encode() + b"\n")
        except OSError:
            self._take(b"")

    def poll(self) -> dict[str, Any] | None:
        """Returns the result, or None if there is none yet. It never waits."""
        while self._read_once(0):
            pass
        return self._outcome() if self.done else None

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Waits for the result and returns it.

        Raises `TimeoutError` after `timeout` seconds. The request then goes on, and you can wait
        again.
        """
        deadline_s = None if timeout is None else time.monotonic() + timeout
        while not self.done:
            if not self._read_once(None if deadline_s is None else deadline_s - time.monotonic()):
                raise TimeoutError(f"the run did not answer within {timeout:g} s")
        return self._outcome()

    def __iter__(self) -> Iterator[str]:
        """Yields each progress update, from the first, until the request has ended."""
        seen = 0
        while seen < len(self.progress) or not self.done:
            if seen == len(self.progress):
                self._read_once(None)
            else:
                seen += 1
                yield self.progress[seen - 1]
        self._outcome()

    async def __aiter__(self) -> AsyncIterator[str]:
        """Yields each progress update, from the first, without blocking the event loop."""
        seen, loop = 0, asyncio.get_running_loop()
        while seen < len(self.progress) or not self.done:
            if seen < len(self.progress):
                seen += 1
                yield self.progress[seen - 1]
            elif not self._read_once(0):
                readable = asyncio.Event()
                # An event loop has one reader for each descriptor, and another task may be
                # awaiting this request too. So each task watches a duplicate of its own.
                with self._connection.dup() as watched:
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

    def _read_once(self, timeout_s: float | None) -> bool:
        """Reads from the connection once. Returns False if nothing came in time."""
        if self.done:
            return False
        if self._must_announce_waiting:
            # Once the run knows that we wait, it takes our leaving to cancel the replacement.
            self._must_announce_waiting = False
            with contextlib.suppress(OSError):
                self._connection.sendall(b'{"waiting": true}\n')
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        if not poller.poll(None if timeout_s is None else max(timeout_s, 0) * 1000):
            return False
        try:
            self._take(self._connection.recv(1 << 18))
        except OSError:
            self._take(b"")
        return True

    def _take(self, data: bytes) -> None:
        """Handles each whole line that has arrived. Empty `data` means that the
        connection closed.
        """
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
    """A `Client` looks at one run and sends it requests. `tenure.connect` makes one.

    It holds no connection, so it stays valid while the run is stopped and started again.

    `status`, `history`, `report` and `log` also work after the run has ended. The other methods
    need a live run on this machine, and raise `RequestFailed` otherwise. Those that change the run
    return a `Request` at once, without waiting for its answer.

    Attributes:
        dir: The run folder.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.dir: Path = folder.path
        self._folder = folder
        self._last: Request | None = None

    @property
    def live(self) -> bool:
        """Whether a supervisor is listening in the run folder, on this machine."""
        return self._folder.is_live()

    @property
    def last_report(self) -> Report | None:
        """The report of this client's latest request, or None until that request has ended."""
        if self._last is None:
            return None
        with contextlib.suppress(RequestFailed):
            self._last.poll()
        return self._last.report

    def status(self, timeout: float = 30.0) -> dict[str, Any]:
        """Returns what `tenure status --json` prints.

        If no supervisor can be asked, this is the last recorded status, and its `live` is False.
        Raises `RequestFailed` if no run has begun in the folder, and `TimeoutError` if a live run
        does not answer within `timeout` seconds.
        """
        status = self._ask_if_live("status", timeout)
        if status is not None:
            return {**status, "live": True}
        if (status := last_status(self._folder)) is None:
            raise RequestFailed(f"the run in {self.dir} has not started")
        return status

    def history(self, timeout: float = 30.0) -> dict[str, Any]:
        """Returns the run's curves, whose size does not grow with the run.

        `curves` has each logged name's (step, mean) points, and `extremes` has the least and the
        greatest point behind each mean. `marks` lists restarts, replacements, rewinds and skips.
        `samples_per_s` is the recent throughput, once a second.
        """
        if (history := self._ask_if_live("history", timeout)) is None:
            self.status()  # This raises if there is no run.
        return history or dict((read_json(self._folder.status) or {}).get("history", {}))

    def report(self) -> Report:
        """Returns what each consumer incarnation has cost so far, and the run's totals."""
        # The live ones are asked for first. One that ends in between is then in both answers, and
        # never in neither.
        live = _parse_report(self._ask_if_live("report", 30) or {}) or Report()
        report = read_report(self._folder.reports)
        ended = {(cost.actor, cost.incarnation, cost.pid) for cost in report.incarnations}
        for cost in live.incarnations:
            if (cost.actor, cost.incarnation, cost.pid) not in ended:
                report.incarnations.append(cost)
                report.totals.add(cost)
        return report

    def stack(self, actor: str | None = None) -> dict[str, str]:
        """Returns the present Python stack of one actor, or of each, by the actor's name."""
        return self._send({"request": "stack", "actor": actor}).wait(30)

    def last_exit(self, actor: str) -> dict[str, str | None]:
        """Returns the `cause` of an actor's last exit, and its traceback or stack as `detail`.

        Both are None if the actor has not exited yet.
        """
        return self._send({"request": "actor", "actor": actor}).wait(30)

    def log(self, actor: str) -> str:
        """Returns the last 64 KiB of an actor's output, or "" if it has printed nothing."""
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
        set: Sequence[str] | Mapping[str, object] = (),
    ) -> Request:
        """Swaps in the code as it is on disk now, and goes on from the same step.

        If the new code fails before it commits a step, the run goes back to the old code and the
        request fails. What you leave out stays as it is. The result's `changes` lists all that
        differs, and its `pause_s` says for how long training stood still.

        Args:
            job: Another job file, as `FILE` or `FILE:NAME`.
            args: The job's new `sys.argv[1:]`.
            microbatch: The most samples in one forward pass.
            ranks: How many consumers train, on each host.
            data: Whether the workers get the new code too.
            policy: Fields of the job's `Policy`, each as `NAME=VALUE`.
            set: Single arguments to change, as `{"learning_rate": 1e-4}` or
                `["learning_rate=1e-4"]`. The other arguments stay as they are.
        """
        if isinstance(args, str):
            raise TypeError(f"args is a list of arguments, such as {args.split()}")
        if isinstance(set, Mapping):
            set = [f"{name}={value}" for name, value in set.items()]
        return self._request(
            "replace",
            job=None if job is None else os.path.abspath(job),
            args=None if args is None else list(map(str, args)),
            microbatch=microbatch,
            ranks=ranks,
            data=data,
            policy=list(policy),
            set=[set] if isinstance(set, str) else list(set),
        )

    def workers(self, count: int) -> Request:
        """Parks or starts workers on this host, so that `count` of them are loading."""
        return self._request("workers", count=count)

    def pause(self) -> Request:
        """Ends the consumers and frees their GPUs. The samples and the state stay in memory."""
        return self._request("pause")

    def resume(self) -> Request:
        """Continues a paused run, or tries a held one again."""
        return self._request("resume")

    def checkpoint(self, to: str | os.PathLike[str] | None = None) -> Request:
        """Writes a checkpoint now: to the run folder, or else to the path `to`."""
        return self._request("checkpoint", to=None if to is None else os.path.abspath(to))

    def rewind(self, step: int, skip: Sequence[str] = ()) -> Request:
        """Takes the run back to the end of `step`. Later checkpoints and metrics are set aside.

        Each of `skip` is a span of steps to pass over from then on, as `"A-B"`.
        """
        return self._request(
            "rewind", step=step, skip=[skip] if isinstance(skip, str) else list(skip)
        )

    def profile(self, steps: int = 5) -> Request:
        """Records the next steps with `torch.profiler`.

        The result has the trace's `path`, and a `table` of the top operations.
        """
        return self._request("profile", steps=steps)

    def restart(self, actor: str) -> Request:
        """Kills an actor, which then restarts as after any death, without spending a retry."""
        return self._request("restart", actor=actor)

    def stop(self) -> Request:
        """Writes a checkpoint at the next boundary between steps, and ends the run."""
        return self._request("stop")

    def _request(self, name: str, **fields: Any) -> Request:
        """Sends a request that changes the run, and remembers it for `last_report`."""
        self._last = None  # If sending fails, the report of an earlier request must not stay.
        self._last = self._send({"request": name, **fields})
        return self._last

    def _send(self, request: dict[str, Any]) -> Request:
        if (connection := self._folder.dial()) is None:
            status = last_status(self._folder) or {"state": RunState.FAILED}
            if status["state"] not in ENDED:
                raise RequestFailed(f"the run in {self.dir} is on {status['host']}; ask it there")
            raise RequestFailed(f"no run is live in {self.dir}")
        return Request(connection, request)

    def _ask_if_live(self, name: str, timeout_s: float) -> dict[str, Any] | None:
        """Returns the supervisor's answer to a question, or None if no supervisor answers it."""
        try:
            return self._send({"request": name}).wait(timeout_s)
        except RequestFailed:
            return None


def connect(run_dir: str | os.PathLike[str] | None = None) -> Client:
    """Returns a `Client` for a run, whether that is live or has ended.

    ```python
    client = tenure.connect("runs/baseline")
    print(client.status()["step"])
    request = client.replace(set={"learning_rate": 1e-4})
    for update in request:
        print(update)
    print(request.result["pause_s"], request.report.totals)
    ```

    Args:
        run_dir: The run folder. A string may also be a run's name. By default it is the one live
            run of the working directory, or else the latest under `./runs`, or else your one live
            run elsewhere.

    Raises:
        JobError: There is no such run, or several are live and `run_dir` does not choose one.
    """
    return Client(find_run(run_dir))
