"""A mirror's files, through fsspec.

`mirror.json` lists the checkpoints that are whole. It is written after their files and before any
is removed. An object appears all at once, and any other file is moved into place, so a reader never
meets half of anything.
"""

import contextlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import cattrs
import fsspec
from fsspec.implementations.local import LocalFileSystem

from tenure.job.errors import JobError
from tenure.state.drafts import DRAFT_SUFFIX
from tenure.state.store import step_of

Stamps = dict[str, tuple[int, int]]
"""Each file's size and time, by its path in the run folder."""

BESIDE_CHECKPOINTS = (
    "metrics.jsonl",
    "provenance",
    "retention.json",
    "timings.json",
    "script",
    "run.json",
)
"""What a start needs beside a checkpoint."""

_MANIFEST = "mirror.json"


@attrs.define
class Manifest:
    """What `mirror.json` holds."""

    id: str = ""
    rewinds: int = 0
    checkpoints: dict[int, Stamps] = attrs.Factory(dict)
    files: Stamps = attrs.Factory(dict)
    """Those beside the checkpoints."""
    writer: str = ""
    """Which start of the run the mirror belongs to. No other may change it."""
    seals: dict[str, str] = attrs.Factory(dict)
    """Each file's `Stored.seal` just after it was copied."""
    record: dict[str, Any] = attrs.Factory(dict)
    """The run's `run.json` once more, since no checkpoint is of use without it."""


class Stored(NamedTuple):
    """A file, as the mirror lists it."""

    size_bytes: int
    seal: str
    """Its ETag or its time, which changes if anybody writes to it."""


def stamps_of(folder: Path, *paths: Path) -> Stamps:
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    found = ((file, file.stat()) for file in files if not file.name.endswith(DRAFT_SUFFIX))
    return {str(file.relative_to(folder)): (s.st_size, s.st_mtime_ns) for file, s in found}


def is_whole(stamps: Stamps, listing: dict[str, Stored]) -> bool:
    return all(name in listing and listing[name].size_bytes == s[0] for name, s in stamps.items())


class Remote:
    """One mirror. Names are paths in the run folder."""

    def __init__(self, url: str, folder: Path) -> None:
        self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root, self._folder = root.rstrip("/"), folder
        # Such are the drivers of S3, GCS and Azure. Their `makedirs` would create a bucket.
        self._is_object_store = bool(self._fs.async_impl) and "ssh" not in self._fs.protocol

    def read(self) -> Manifest | None:
        """None if there is no manifest that can be read."""
        found = self._json(_MANIFEST) or {}
        with contextlib.suppress(cattrs.BaseValidationError):
            return cattrs.structure(found, Manifest) if found.get("id") else None
        return None

    def survey(self) -> Manifest:
        """What the files show of a place with no manifest. Raises `JobError` for no mirror."""
        self._check_bucket()
        listing, record = self.listing(), self._json("run.json") or {}
        checkpoints: dict[int, Stamps] = defaultdict(dict)
        files: Stamps = {}
        for name, (size_bytes, _) in listing.items():
            top, _, rest = name.partition("/")
            step = step_of(rest.partition("/")[0]) if top == "checkpoints" else None
            if step is not None or top != "checkpoints":
                (files if step is None else checkpoints[step])[name] = size_bytes, 0
        is_run_folder = any(self._fs.exists(self._at(name)) for name in ("lock", "events.jsonl"))
        if is_run_folder or (checkpoints and "id" not in record):
            raise JobError("--mirror names a run folder, or other checkpoints; name a new place")
        if "id" not in record:
            return Manifest()
        return Manifest(record["id"], len(record.get("rewinds", ())), dict(checkpoints), files)

    def listing(self) -> dict[str, Stored]:
        """The files that a manifest may name."""
        found = {}
        for name in ("checkpoints", *BESIDE_CHECKPOINTS):
            for path, info in self._fs.find(self._at(name), detail=True).items():
                info = info or self._fs.info(path)  # Some drivers give none for a single file.
                seal = info.get("ETag") or info.get("etag") or info.get("mtime") or ""
                if not path.endswith(DRAFT_SUFFIX):
                    found[path.removeprefix(f"{self._root}/")] = Stored(info["size"], str(seal))
        return found

    def write(self, manifest: Manifest) -> None:
        with self._placing(_MANIFEST) as target:
            self._fs.pipe_file(target, json.dumps(cattrs.unstructure(manifest)).encode())

    def put(self, name: str) -> None:
        with self._placing(name) as target:
            self._fs.put_file(str(self._folder / name), target)
            if isinstance(self._fs, LocalFileSystem):
                with contextlib.suppress(OSError):  # Some file systems have no permissions.
                    shutil.copymode(self._folder / name, target)

    def get(self, name: str, stamp: tuple[int, int], to: Path) -> None:
        to.parent.mkdir(parents=True, exist_ok=True)
        self._fs.get_file(self._at(name), str(to))
        os.utime(to, ns=(stamp[1], stamp[1]))  # So that it is not sent back.

    def copy(self, name: str, folder: str) -> None:
        if self._fs.exists(self._at(name)):
            with self._placing(f"{folder}/{name}") as target:
                self._fs.cp_file(self._at(name), target)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._at(name))

    def remove_leftovers(self, manifest: Manifest, dropped: set[int]) -> None:
        """Removes the dropped steps, and the files that no listed checkpoint has any more."""
        wanted = {self._at(name) for stamps in manifest.checkpoints.values() for name in stamps}
        folders = {os.path.dirname(path) for path in wanted}
        ours, top = dropped | manifest.checkpoints.keys(), self._at("checkpoints/")
        for path, info in sorted(self._fs.find(top, withdirs=True, detail=True).items())[::-1]:
            is_ours = step_of(path.removeprefix(top).partition("/")[0]) in ours
            if (is_ours or path.endswith(DRAFT_SUFFIX)) and path.rstrip(
                "/"
            ) not in wanted | folders:
                with contextlib.suppress(FileNotFoundError):
                    if info["type"] != "directory":
                        self._fs.rm_file(path)
                    elif not self._is_object_store:
                        self._fs.rmdir(path)

    def _check_bucket(self) -> None:
        bucket = self._root.partition("/")[0]
        try:
            if self._is_object_store:
                self._fs.info(bucket)
        except FileNotFoundError:
            raise JobError(
                f"--mirror names the bucket {bucket}, which does not exist; check its name, or "
                "create it first"
            ) from None
        except PermissionError:
            pass  # The keys may be good for one prefix alone.

    def _json(self, name: str) -> dict[str, Any] | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            value = json.loads(self._fs.cat_file(self._at(name)))
            return value if isinstance(value, dict) else None
        return None

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextlib.contextmanager
    def _placing(self, name: str) -> Iterator[str]:
        """Yields where to write. On an object store a move would be a second, serial copy."""
        if self._is_object_store:
            yield self._at(name)
            return
        folder, _, file = self._at(name).rpartition("/")
        self._fs.makedirs(folder, exist_ok=True)
        yield (draft := f"{folder}/.{file}{DRAFT_SUFFIX}")
        self._fs.mv(draft, self._at(name))
