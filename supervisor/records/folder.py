"""This module has `RunFolder`, which knows where everything lies in a run's folder.

The supervisor claims the folder with a lock, and holds it open so that it can follow a move.
Commands use the same class to read the run's files and to reach its control socket. The module also
has the helpers that read and atomically replace the small JSON files in the folder.
"""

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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tenure.actors.runtime.descriptors import Descriptor
from tenure.files.records import FileRecords
from tenure.files.rules import FORK_FILES
from tenure.files.strays import LOST
from tenure.job.errors import JobError
from tenure.state.store import NAMED_PATTERNS, CheckpointStore, newest_first
from tenure.supervisor.records.lock import Lock

DEFAULT_PARENT = Path("runs")
TRACKED = "tracked.json"
"""The file that marks a tracker's folder as written by Tenure."""
SUMMARIES = ".summaries"
"""The folder for what is derived from the long files. It may be deleted at any time."""
# What belongs to a run, and is set aside by `--fresh`. Anything else in the folder is the job's.
_OWN = (
    "run.json",
    "status.json",
    "events.jsonl*",
    "metrics*.jsonl",
    "reports.jsonl",
    "retention.json",
    "mirrored.json",
    "rewound-*",
    "superseded-*",
    f"{FORK_FILES}*",
    LOST,
    SUMMARIES,
    "timings.json",
    *NAMED_PATTERNS,
)
_OWN_FOLDERS = ("logs", "checkpoints", "unreadable", "provenance", "profiles", "private")
_DIAL_S = 5
HOST_FOLDER = re.compile(r"node-\d+")


class _Inside:
    """An attribute of `RunFolder` that gives a path within it, and so follows a move."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", kind: type) -> Path:
        return folder.path / self._name


class RunFolder:
    """One host's folder of a run.

    Hosts that share a disk have folders called `node-N` inside host 0's. With `one_of_several`, a
    folder with such a name is taken for one of those.
    """

    logs = _Inside("logs")
    checkpoints = _Inside("checkpoints")
    unreadable = _Inside("unreadable")
    provenance = _Inside("provenance")
    private = _Inside("private")
    profiles = _Inside("profiles")
    tensorboard = _Inside("tensorboard")
    retention = _Inside("retention.json")
    mirrored = _Inside("mirrored.json")
    timings = _Inside("timings.json")
    events = _Inside("events.jsonl")
    metrics = _Inside("metrics.jsonl")
    reports = _Inside("reports.jsonl")
    report_totals = _Inside(f"{SUMMARIES}/reports.json")
    status = _Inside("status.json")
    record = _Inside("run.json")

    def __init__(self, path: Path, one_of_several: bool = False) -> None:
        self.path = path.resolve()
        self._is_nested = one_of_several and bool(HOST_FOLDER.fullmatch(self.path.name))
        self.on_moved: Callable[[bool], None] = lambda is_new: None
        """Is called when `follow` has found the folder elsewhere (False) or made it anew (True)."""
        self._handle: Descriptor | None = None
        self._identity: dict[str, Any] = {}
        self._link: Path | None = None
        self._missed_s: float | None = None

    @property
    def name(self) -> str:
        """The run's name, which is that of its folder, or of the one around a host's folder."""
        around = self.path.parent
        is_inside = around.parent.name == DEFAULT_PARENT.name or os.path.exists(around / "lock")
        return (
            around.name if HOST_FOLDER.fullmatch(self.path.name) and is_inside else self.path.name
        )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns an `OSError` into a `JobError`, around writes that a run cannot do without."""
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
                    f"a run is already live in {self.path}; stop it, or give this one another "
                    "--name or --run-dir"
                ) from None
            self._lock.sign()
            self._handle = Descriptor(os.open(self.path, os.O_PATH | os.O_DIRECTORY))
        return self._lock

    def is_ours(self) -> bool:
        """Says whether `path` still leads to the folder that this process has claimed."""
        return self._leads_here(self.path)

    def follow(self, patience_s: float = 0.0) -> bool:
        """Makes `path` lead to the claimed folder again, and returns whether it does.

        A folder that was moved is found through its open descriptor. One that was deleted is made
        again, once it has been missing for `patience_s`.
        """
        if self._handle is None or self.is_ours():
            return True
        moved = Path(os.readlink(f"/proc/self/fd/{self._handle.fileno()}"))
        is_new = not self._leads_here(moved)
        if is_new:
            self._missed_s = self._missed_s or time.monotonic()
            if time.monotonic() - self._missed_s < patience_s or not self._remake():
                return False
        else:
            self.path = moved
            self._register()
        self._missed_s = None
        self.on_moved(is_new)
        return True

    def _leads_here(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            if self._handle:
                return os.path.samestat(os.fstat(self._handle.fileno()), path.stat())
        return False

    def _remake(self) -> bool:
        if self.recorded().get("id") not in (None, self._identity.get("id")):
            return False  # Another run has taken its place.
        self._lock.release()
        with contextlib.suppress(JobError, OSError):
            self.claim()
            self.logs.mkdir(exist_ok=True)
            self.write_record(self._identity)
        return self.is_ours()

    def await_release(self, timeout_s: float = 10.0) -> None:
        """Waits until the supervisor has exited, so that a new start will not be refused."""
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s:
            try:
                Lock(self.path / "lock")
            except BlockingIOError:
                time.sleep(0.01)
                continue
            except FileNotFoundError:
                pass
            return

    def set_aside(self) -> Path | None:
        """Moves the last run's files, if any, into a new `earlier-N` folder, and returns that."""
        if not self.record.exists() and not self.checkpoint_files():
            return None
        files = [file for pattern in (*_OWN, *_OWN_FOLDERS) for file in self.path.glob(pattern)]
        if (self.tensorboard / TRACKED).exists():  # Otherwise the job has written it by itself.
            files.append(self.tensorboard)
        number = 1
        while (aside := self.path / f"earlier-{number}").exists():
            number += 1
        with self.writing():
            aside.mkdir()
            if records := FileRecords.current(self.path):
                records.move_to(aside)
            for file in files:
                file.rename(aside / file.name)
        return aside

    def set_aside_after(self, step: int, rewind: int) -> None:
        """Moves the later checkpoints into a folder named for the rewind's number."""
        for path in [path for at, path in self.checkpoint_files() if at > step]:
            self.move_into(self.rewound(rewind), path)

    def move_into(self, folder: Path, path: Path) -> Path:
        """Moves a checkpoint into a folder without overwriting any, and returns its new path."""
        target = folder / path.name
        if os.path.lexists(target):
            target = folder / f"{uuid.uuid4().hex[:8]}-{path.name}"
        with self.writing(), contextlib.suppress(FileNotFoundError):  # Another host moved it.
            folder.mkdir(exist_ok=True)
            path.rename(target)
        return target

    def rewound(self, rewind: int) -> Path:
        """Returns the folder for the files that the rewind with this number sets aside."""
        return self.path / f"rewound-{rewind}"

    def identity(self) -> dict[str, Any]:
        """Returns the contents of `run.json`, with a new `id` if it has none."""
        return {"id": uuid.uuid4().hex[:12], **self.recorded()}

    def write_record(self, identity: dict[str, Any]) -> None:
        self._identity = identity
        with self.writing():
            replace_json(self.record, identity)

    def recorded(self) -> dict[str, Any]:
        """Returns the contents of `run.json` as stored, or an empty dict if it cannot be read."""
        return read_json(self.record) or {}

    @property
    def store(self) -> CheckpointStore:
        """The run's periodic checkpoints."""
        return CheckpointStore(self.checkpoints)

    def checkpoint_files(self) -> list[tuple[int, Path]]:
        """Lists the step and the path of each checkpoint, file or folder, newest first."""
        return self.store.by_step()

    def rewound_files(self) -> list[tuple[int, Path]]:
        """Lists the checkpoints that rewinds have set aside, in the same way."""
        return newest_first(self.path.glob("rewound-*/step-*"))

    def host_folders(self) -> list["RunFolder"]:
        """Returns the folders that other hosts of this run have made inside this one."""
        paths = sorted(self.path.glob("node-*/"))
        return [RunFolder(path) for path in paths if HOST_FOLDER.fullmatch(path.name)]

    def relatives(self) -> list["RunFolder"]:
        """Returns the run's other folders on this disk.

        A host may get another node rank at each start, so its last checkpoint may be in any of
        them.
        """
        top = RunFolder(self.path.parent) if self._is_nested else self
        others = (folder for folder in top.host_folders() if "leader" in folder.recorded())
        return [folder for folder in (top, *others) if folder.path != self.path]

    def reachable_checkpoints(self) -> list[tuple[int, Path]]:
        """Lists this folder's checkpoints and its relatives', newest first and then ours first."""
        files = [file for each in (self, *self.relatives()) for file in each.checkpoint_files()]
        return sorted(files, key=lambda file: -file[0])

    def disown_relatives(self) -> None:
        """Sets the relatives' checkpoints aside, so that a fresh run never continues from them."""
        for folder in self.relatives():
            with contextlib.suppress(FileNotFoundError):  # Its own host may be doing the same.
                folder.checkpoints.rename(folder.path / f"earlier-{uuid.uuid4().hex[:8]}")

    @contextlib.contextmanager
    def socket_address(self) -> Iterator[str]:
        """Yields a short name for the control socket, whose path may be too long for an address."""
        folder = Descriptor(os.open(self.path, os.O_PATH | os.O_DIRECTORY))
        try:
            yield f"/proc/self/fd/{folder.fileno()}/control.sock"
        finally:
            folder.close()

    def dial(self) -> socket.socket | None:
        """Connects to the run's supervisor, or returns None if there is none.

        Raises `TimeoutError` if it does not accept, as when it is suspended and its backlog is
        full.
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
        """Links to the folder from the user's registry, so that commands find it from anywhere."""
        self._register()
        try:
            yield
        finally:
            self._unregister()

    def _register(self) -> None:
        self._unregister()
        if registry := registry_folder():
            self._link = registry / hashlib.sha256(bytes(self.path)).hexdigest()[:16]
            with contextlib.suppress(OSError):
                self._link.symlink_to(self.path)

    def _unregister(self) -> None:
        if self._link:
            self._link.unlink(missing_ok=True)


def stamp_of(path: Path) -> tuple[int, int]:
    """Returns a file's size and time, which any write changes. Both are 0 if it is missing."""
    try:
        found = path.stat()
    except OSError:
        return 0, 0
    return found.st_size, found.st_mtime_ns


def read_json(path: Path) -> dict[str, Any] | None:
    """Returns the JSON object in a file, or None if it is missing, damaged or no object."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def write_json(path: Path, value: object) -> None:
    """Replaces a file if it can. On a full disk the old contents stay, and the run goes on."""
    with contextlib.suppress(OSError):
        replace_json(path, value)


def replace_json(path: Path, value: object, mode: int = 0o666) -> None:
    replace_bytes(path, json.dumps(value).encode(), mode)


def replace_bytes(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replaces a file atomically. It has its mode before it has contents, which may be secret."""
    partial = path.with_name(f".{path.name}.partial")
    with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)
    partial.replace(path)


def registry_folder() -> Path | None:
    """Returns the user's folder of links to live runs, or None if it cannot be used safely."""
    folder = Path(tempfile.gettempdir()) / f"tenure-{os.getuid()}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():
            return folder
    return None
