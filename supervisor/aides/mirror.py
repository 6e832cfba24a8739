"""The mirror's process: it copies checkpoints out of the run folder, and back into an empty one."""

import os
import shutil
from pathlib import Path, PurePath
from typing import Any

import attrs

from ...actors.errors import Refusal
from ...actors.runtime.actor import Actor
from ...actors.state.drafts import draft_of
from ..records.folder import RunFolder
from ..records.retention import Retention
from .protocol import MIRROR, CatchUp, Fetch, Look
from .remote import Manifest, Remote, Stamps, stamps_of


class Mirror(Actor):
    accepts = MIRROR.accepts

    def __init__(self, path: str, url: str, is_fresh: bool) -> None:
        os.nice(10)
        self._folder, self._url, self._is_fresh = RunFolder(Path(path)), url, is_fresh
        self._manifest: Manifest | None = None
        self._wanted: int | None = None

    def receive(self, message: CatchUp | Look | Fetch) -> object:
        if self._manifest is None:
            try:
                self._remote = Remote(self._url, self._folder.path)
            except (ImportError, ValueError) as error:
                return Refusal(f"--mirror cannot use that URL: {error}")
            found = self._remote.read()
            if not found.id and self._remote.is_in_use():
                return Refusal(
                    "--mirror names a run folder, or other checkpoints; name a new place"
                )
            self._manifest = found
        manifest, record = self._manifest, self._folder.recorded()
        if manifest.id not in ("", record.get("id", manifest.id)):
            is_empty = isinstance(message, Look | Fetch) and not self._folder.checkpoint_files()
            if not (self._is_fresh or is_empty):
                return Refusal("it holds another run; name another URL, or add --fresh")
            if self._is_fresh:
                self._set_aside(manifest, -1, f"earlier-{manifest.id}")
                manifest = self._manifest = Manifest()
        if isinstance(message, Look):
            return self._look(manifest, len(record.get("rewinds", ())))
        if isinstance(message, Fetch):
            self._fetch(manifest)
            return None
        return self._catch_up(manifest, record, message.is_last)

    def _look(self, manifest: Manifest, rewinds: int) -> int | None:
        own = max((step for step, _ in self._folder.reachable_checkpoints()), default=-1)
        whole = (
            step
            for step in sorted(manifest.checkpoints, reverse=True)
            if self._remote.has(manifest.checkpoints[step])
        )
        self._wanted = next(whole, None)
        if manifest.checkpoints and self._wanted is None and own < 0:
            raise OSError("none of its checkpoints is whole")
        is_later = (manifest.rewinds, self._wanted or 0) > (rewinds, own)
        return (self._wanted or 0) if manifest.id and is_later else None

    def _fetch(self, manifest: Manifest) -> None:
        """The checkpoint comes last, so that a start after a crash in between looks again."""
        folder, known = self._folder, len(self._folder.recorded().get("rewinds", ()))
        if manifest.rewinds > known:  # This disk has missed one.
            folder.set_aside_after(-1, manifest.rewinds)
        for name, stamp in manifest.files.items():
            self._remote.get(name, stamp, self._inside(name))
        if self._wanted is None:
            return
        stamps = manifest.checkpoints[self._wanted]
        target = self._inside(*PurePath(next(iter(stamps))).parts[:2])
        draft = draft_of(target)
        for name, stamp in stamps.items():
            self._remote.get(name, stamp, draft / self._inside(name).relative_to(target))
        shutil.rmtree(target, ignore_errors=True)
        draft.replace(target)

    def _inside(self, *parts: str) -> Path:
        if (path := PurePath(*parts)).is_absolute() or ".." in path.parts:
            raise ValueError(f"mirror.json names {path}, which is outside the run folder")
        return self._folder.path / path

    def _catch_up(self, manifest: Manifest, record: dict[str, Any], is_last: bool) -> bool:
        """Copies one checkpoint. The record has been read first, so none is of steps taken back."""
        folder, rewinds, before = self._folder, record.get("rewinds", []), attrs.asdict(manifest)
        if not manifest.id:  # Before any checkpoint, which would pass for somebody else's.
            manifest.id, manifest.rewinds = record["id"], len(rewinds)
            self._put_files(manifest)
            self._remote.write(manifest)
            return True
        if missed := rewinds[manifest.rewinds :]:
            manifest.rewinds = len(rewinds)
            self._set_aside(manifest, min(missed), folder.rewound(len(rewinds)).name)
        try:
            found = {
                step: (path, stamps_of(folder.path, path))
                for step, path in folder.checkpoint_files()
            }
            reasons = Retention.read(folder).reasons([*found, *manifest.checkpoints])
            new = [
                step
                for step, (_, stamps) in found.items()
                if reasons[step] and stamps and stamps != manifest.checkpoints.get(step)
            ]
            if new:
                self._put_checkpoint(manifest, new[0], *found[new[0]])
            if attrs.asdict(manifest) != before or is_last:
                self._put_files(manifest)
        except FileNotFoundError as error:
            if not str(error.filename).startswith(str(folder.path)):
                raise
            self._manifest = None
            return True  # It has just been pruned.
        reasons = Retention.read(folder).reasons(manifest.checkpoints)
        manifest.checkpoints = {at: s for at, s in manifest.checkpoints.items() if reasons[at]}
        if attrs.asdict(manifest) != before:
            self._remote.write(manifest)
            self._remote.keep_only(manifest)
        return len(new) > 1

    def _put_checkpoint(self, manifest: Manifest, step: int, path: Path, stamps: Stamps) -> None:
        for name in sorted(stamps, key=lambda name: name.endswith(".metadata")):
            self._remote.put(name)
        if stamps_of(self._folder.path, path) in (stamps, {}):  # Or it has been written again.
            manifest.checkpoints[step] = stamps

    def _put_files(self, manifest: Manifest) -> None:
        folder = self._folder
        paths = (
            folder.metrics,
            folder.provenance,
            folder.retention,
            folder.path / "script",
            folder.record,
        )
        stamps = stamps_of(folder.path, *paths)
        for name in (name for name, stamp in stamps.items() if manifest.files.get(name) != stamp):
            self._remote.put(name)
        manifest.files = stamps

    def _set_aside(self, manifest: Manifest, step: int, name: str) -> None:
        """Copies the later checkpoints. They go from their place with the next manifest."""
        for later in [at for at in manifest.checkpoints if at > step]:
            for file in manifest.checkpoints.pop(later):
                self._remote.copy(file, name)
        for file in manifest.files if step < 0 else ():
            self._remote.copy(file, name)
