"""The run folder: its lock and its files, and how commands find one."""

import contextlib
import hashlib
import json
import os
import re
import socket
import struct
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..actors.errors import JobError
from ..actors.runtime.descriptors import Descriptor
from .lock import Lock

DEFAULT_PARENT = Path("runs")
_OWN = ("run.json", "status.json", "events.jsonl*", "metrics*.jsonl", "reports.jsonl", "*.pt")
_DIAL_S = 5
_HOST_FOLDER = re.compile(r"node-\d+")
_CHECKPOINT = re.compile(r"step-(\d{9,})\.pt")


class RunFolder:
    def __init__(self, path: Path, one_of_several: bool = False) -> None:
        self.path = path.resolve()
        self._is_nested = one_of_several and bool(_HOST_FOLDER.fullmatch(self.path.name))
        self.logs = self.path / "logs"
        self.checkpoints = self.path / "checkpoints"
        self.events = self.path / "events.jsonl"
        self.metrics = self.path / "metrics.jsonl"
        self.reports = self.path / "reports.jsonl"
        self.status = self.path / "status.json"
        self.record = self.path / "run.json"
        self.unreadable = self.path / "unreadable"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """For what a run cannot begin without."""
        try:
            yield
        except OSError as error:
            raise JobError(f"cannot use {self.path} as a run folder: {error.strerror}") from None

    def claim(self) -> Lock:
        """Locks the folder until this process ends."""
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock = Lock(self.path / "lock")
            except BlockingIOError:
                raise JobError(
                    f"a run is already live in {self.path}; stop it, or choose another --run-dir"
                ) from None
            self._lock.sign()
        return self._lock

    def await_release(self, timeout_s: float = 10.0) -> None:
        """Returns when the supervisor has exited, so that a `start` will not be refused."""
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s:
            try:
                Lock(self.path / "lock")
            except BlockingIOError:
                time.sleep(0.01)
            else:
                return

    def set_aside(self) -> Path | None:
        """Moves the last run's files into a folder of their own, and returns that."""
        if not self.record.exists() and not self.checkpoint_files():
            return None
        files = [
            file
            for pattern in (*_OWN, "logs", "checkpoints", "unreadable")
            for file in self.path.glob(pattern)
        ]
        number = 1
        while (aside := self.path / f"earlier-{number}").exists():
            number += 1
        with self.writing():
            aside.mkdir()
            for file in files:
                file.rename(aside / file.name)
        return aside

    def identity(self) -> dict[str, Any]:
        """What `run.json` holds, or a new run's."""
        return {"id": uuid.uuid4().hex[:12], **self.recorded()}

    def write_record(self, identity: dict[str, Any]) -> None:
        with self.writing():
            _replace_json(self.record, identity)

    def recorded(self) -> dict[str, Any]:
        return read_json(self.record) or {}

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09d}.pt"

    def checkpoint_files(self) -> list[tuple[int, Path]]:
        """(step, path), newest first."""
        named = ((_CHECKPOINT.fullmatch(p.name), p) for p in self.checkpoints.glob("step-*.pt"))
        return sorted(((int(match[1]), path) for match, path in named if match), reverse=True)

    def host_folders(self) -> list["RunFolder"]:
        """Those that other hosts of this run have made inside it."""
        paths = sorted(self.path.glob("node-*/"))
        return [RunFolder(path) for path in paths if _HOST_FOLDER.fullmatch(path.name)]

    def relatives(self) -> list["RunFolder"]:
        """The run's other folders on this disk. A host may get another node rank at each start."""
        top = RunFolder(self.path.parent) if self._is_nested else self
        others = (folder for folder in top.host_folders() if "leader" in folder.recorded())
        return [folder for folder in (top, *others) if folder.path != self.path]

    def reachable_checkpoints(self) -> list[tuple[int, Path]]:
        """Our own and our relatives', newest first, and ours first among those of one step."""
        files = [file for each in (self, *self.relatives()) for file in each.checkpoint_files()]
        return sorted(files, key=lambda file: -file[0])

    def disown_relatives(self) -> None:
        """Sets their checkpoints aside, so that a fresh run never continues from them."""
        for folder in self.relatives():
            with contextlib.suppress(FileNotFoundError):  # Its own host may be doing the same.
                folder.checkpoints.rename(folder.path / f"earlier-{uuid.uuid4().hex[:8]}")

    @contextlib.contextmanager
    def socket_address(self) -> Iterator[str]:
        """A short name for the control socket. A real path may be too long for a socket address."""
        folder = Descriptor(os.open(self.path, os.O_PATH | os.O_DIRECTORY))
        try:
            yield f"/proc/self/fd/{folder.fileno()}/control.sock"
        finally:
            folder.close()

    def dial(self) -> socket.socket | None:
        """A connection to the run's supervisor, or None if it has none.

        Raises `TimeoutError` if it takes none, as when it is suspended and its backlog is full.
        """
        connection = socket.socket(socket.AF_UNIX)
        # With `settimeout`, a Unix socket would not wait for room in the backlog at all.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _DIAL_S, 0))
        try:
            with self.socket_address() as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            if isinstance(error, PermissionError):
                raise JobError(f"the run in {self.path} belongs to another user") from None
            if isinstance(error, BlockingIOError):
                raise TimeoutError(f"the run in {self.path} does not answer") from None
            return None
        return connection

    def is_live(self) -> bool:
        try:
            connection = self.dial()
        except TimeoutError:
            return True
        if connection:
            connection.close()
        return connection is not None

    @contextlib.contextmanager
    def registered(self) -> Iterator[None]:
        """Lets commands find the run from any directory."""
        name = hashlib.sha256(bytes(self.path)).hexdigest()[:16]
        link = registry / name if (registry := _registry()) else None
        if link:
            with contextlib.suppress(OSError):
                link.symlink_to(self.path)
        try:
            yield
        finally:
            if link:
                link.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def write_json(path: Path, value: object) -> None:
    """Atomic. With a full disk the old contents stay, which is no reason to end a run."""
    with contextlib.suppress(OSError):
        _replace_json(path, value)


def _replace_json(path: Path, value: object) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def _registry() -> Path | None:
    folder = Path(tempfile.gettempdir()) / f"tenure-{os.getuid()}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():
            return folder
    return None


def known_runs() -> list[RunFolder]:
    """This user's live runs, and every run under `./runs`."""
    registry = _registry()
    paths = {link.resolve() for link in registry.iterdir()} if registry else set()
    live = {path for path in paths if RunFolder(path).is_live()}
    locks = (*DEFAULT_PARENT.glob("*/lock"), *DEFAULT_PARENT.glob("*/node-*/lock"))
    local = {lock.parent.resolve() for lock in locks}
    return [RunFolder(path) for path in sorted(live | local)]


def find_run(directory: str | os.PathLike[str] | None) -> RunFolder:
    """The run in `directory`; or else the one live run; or else the last one under `./runs`."""
    if directory is not None:
        top = RunFolder(Path(directory))
        used = [
            folder
            for folder in (top, *top.host_folders())
            if any(path.exists() for path in (folder.path / "lock", folder.reports, folder.status))
        ]
        if not used:
            raise JobError(f"there is no run in {directory}")
        return next((folder for folder in used if len(used) == 1 or folder.is_live()), used[0])
    runs = known_runs()
    live = [run for run in runs if run.is_live()]
    live = [run for run in live if run.path.is_relative_to(Path.cwd())] or live
    if len(live) > 1:
        listing = "".join(f"\n  {run.path}" for run in live)
        raise JobError(f"several runs are live; choose one with --run-dir:{listing}")
    ended = sorted((r for r in runs if r.status.exists()), key=lambda r: -r.status.stat().st_mtime)
    if not live and not ended:
        raise JobError("no run is live, and there is none under ./runs; name one with --run-dir")
    return (live or ended)[0]
