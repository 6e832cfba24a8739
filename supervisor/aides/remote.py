"""A mirror's files, through fsspec.

`mirror.json` lists the checkpoints that are whole. It is written after their files and before any
is removed, and every file is moved into place, so a reader never meets half of anything.
"""

import json
import os
from pathlib import Path

import attrs
import cattrs
import fsspec

Stamps = dict[str, tuple[int, int]]
"""Each file's size and time, by its path in the run folder."""

_MANIFEST = "mirror.json"


@attrs.define
class Manifest:
    id: str = ""
    rewinds: int = 0
    checkpoints: dict[int, Stamps] = attrs.Factory(dict)
    files: Stamps = attrs.Factory(dict)
    """What a start needs beside a checkpoint."""


def stamps_of(folder: Path, *paths: Path) -> Stamps:
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    found = ((file, file.stat()) for file in files if not file.name.endswith(".partial"))
    return {str(file.relative_to(folder)): (s.st_size, s.st_mtime_ns) for file, s in found}


class Remote:
    def __init__(self, url: str, folder: Path) -> None:
        self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root, self._folder = root.rstrip("/"), folder

    def read(self) -> Manifest:
        try:
            return cattrs.structure(json.loads(self._fs.cat_file(self._at(_MANIFEST))), Manifest)
        except FileNotFoundError:
            return Manifest()

    def is_in_use(self) -> bool:
        """Whether it has a run folder's own files, or checkpoints."""
        if any(self._fs.exists(self._at(name)) for name in ("lock", "events.jsonl")):
            return True
        return any("/step-" in path for path in self._fs.find(self._at("checkpoints")))

    def write(self, manifest: Manifest) -> None:
        text = json.dumps(cattrs.unstructure(manifest))
        self._fs.pipe_file(draft := self._draft(_MANIFEST), text.encode())
        self._fs.mv(draft, self._at(_MANIFEST))

    def put(self, name: str) -> None:
        self._fs.put_file(str(self._folder / name), draft := self._draft(name))
        self._fs.mv(draft, self._at(name))

    def get(self, name: str, stamp: tuple[int, int], to: Path) -> None:
        to.parent.mkdir(parents=True, exist_ok=True)
        self._fs.get_file(self._at(name), str(draft := to.with_name(f".{to.name}.partial")))
        os.utime(draft, ns=(stamp[1], stamp[1]))  # So that it is not sent back.
        draft.replace(to)

    def has(self, stamps: Stamps) -> bool:
        return all(
            self._fs.exists(self._at(name)) and self._fs.size(self._at(name)) == size
            for name, (size, _) in stamps.items()
        )

    def copy(self, name: str, folder: str) -> None:
        if self._fs.exists(self._at(name)):
            self._fs.makedirs(
                os.path.dirname(target := self._at(f"{folder}/{name}")), exist_ok=True
            )
            self._fs.cp_file(self._at(name), target)

    def keep_only(self, manifest: Manifest) -> None:
        """Removes the other checkpoints, and whatever a writer that was killed has left."""
        wanted = {self._at(name) for stamps in manifest.checkpoints.values() for name in stamps}
        found = self._fs.find(self._at("checkpoints"), withdirs=True, detail=True)
        for path in sorted(found, reverse=True):
            name = path.removeprefix(self._at("checkpoints/"))
            is_wanted = any(
                each == path or each.startswith(f"{path.rstrip('/')}/") for each in wanted
            )
            if name.startswith(("step-", ".step-")) and not is_wanted and self._fs.exists(path):
                self._fs.rm(path, recursive=True)

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _draft(self, name: str) -> str:
        folder, _, file = self._at(name).rpartition("/")
        self._fs.makedirs(folder, exist_ok=True)
        return f"{folder}/.{file}.partial"
