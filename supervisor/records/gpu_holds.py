"""This module keeps the list of which of this user's runs holds which GPU of the machine.

Each holder has a file in the user's registry folder, and keeps a lock on it. The kernel releases
that lock however the process ends, so a file that can be locked is a dead run's, and is removed.
Holders read and write the files in turns, so of two starts in one moment the second sees the first.

Where the registry cannot be used, no run is seen to hold anything, and every start goes ahead.
"""

import contextlib
import fcntl
import json
import os
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from tenure.actors.runtime.descriptors import Descriptor
from tenure.supervisor.records.folder import read_json, registry_folder

_TURN_S = 2.0  # A turn takes microseconds, unless its process has been suspended.

Holders = dict[str, list[str]]
"""The names of the runs that hold each GPU, by its UUID. A free GPU is not in it."""


class GpuHolds:
    """One process's entry in the list, and its view of the others'."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: Descriptor | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[Holders]:
        """Yields what the others hold. None of them takes a GPU until the block has ended."""
        holders: Holders = {}
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if folder := _folder():
                    lock = Descriptor(os.open(folder, os.O_RDONLY))
                    stack.callback(lock.close)
                    deadline_s = time.monotonic() + _TURN_S
                    while not _try_lock(lock) and time.monotonic() < deadline_s:
                        time.sleep(0.002)
                    holders = self._read_others(folder)
            yield holders

    def write(self, name: str, uuids: Collection[str]) -> None:
        """Records, within a turn, that the run of this name holds these GPUs and no others."""
        with contextlib.suppress(OSError):
            if self._file is None and (folder := _folder()):
                self._path = folder / uuid.uuid4().hex
                self._file = Descriptor(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
                _try_lock(self._file)
            if self._file:
                entry = json.dumps({"name": name, "gpus": sorted(uuids)}).encode()
                os.ftruncate(self._file.fileno(), os.pwrite(self._file.fileno(), entry, 0))

    def close(self) -> None:
        """Gives up every GPU."""
        if self._file and self._path:
            self._path.unlink(missing_ok=True)
            self._file.close()
            self._file = None

    def _read_others(self, folder: Path) -> Holders:
        holders: Holders = {}
        for path in sorted(set(folder.iterdir()) - {self._path}):
            with (
                contextlib.suppress(FileNotFoundError),
                contextlib.closing(Descriptor(os.open(path, os.O_RDONLY))) as file,
            ):
                if _try_lock(file):
                    path.unlink()
                elif entry := read_json(path):
                    for gpu in entry["gpus"]:
                        holders.setdefault(gpu, []).append(entry["name"])
        return holders


def _folder() -> Path | None:
    if (registry := registry_folder()) is None:
        return None
    (folder := registry / "gpus").mkdir(exist_ok=True)
    return folder


def _try_lock(file: Descriptor) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
