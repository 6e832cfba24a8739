"""The mirror's process: it copies checkpoints out of the run folder, and back into it.

Invariants:
- The manifest is read again before every change, and only the start that it names changes anything.
- A start takes the mirror over once, and only if it looked at it before it began, or nobody else
  has written to it. So the newest start wins, and a stale machine stops.
- What another machine has written, and this run folder has not gone on from, is set aside.
- A checkpoint is removed only after all that is to take its place has arrived.
"""

import contextlib
import json
import os
import shutil
import time
import zipfile
import zlib
from pathlib import Path, PurePath
from typing import Any

import attrs
import cattrs

from ...actors.errors import JobError, Refusal
from ...actors.runtime.actor import Actor
from ...actors.state.drafts import draft_of
from ..policy.retention import Retention
from ..records.folder import RunFolder, read_json, step_of, write_json
from ..records.retention import holding, read_retention, write_retention
from .protocol import MIRROR, CatchUp, Fetch, Look
from .remote import BESIDE_CHECKPOINTS, Manifest, Remote, Stamps, Stored, is_whole, stamps_of

_VERIFY_S = 30.0
_TAKEN_OVER = (
    "another machine has taken the run on and writes to it, so this one leaves it alone; stop this "
    "run if that machine is the one that is meant to train"
)


@attrs.define
class _Known:
    """What this run folder knows of its mirror. `mirrored.json` holds it."""

    writer: str = ""
    checkpoints: dict[int, Stamps] | None = None
    """Those that this folder has written or gone on from. None before it has met the mirror."""
    looked: str = ""
    """The start that has looked at the mirror, and has not taken it over yet."""
    torn: list[int] = attrs.Factory(list)
    """The steps whose copy on the mirror has turned out to be damaged."""


class Mirror(Actor):
    """`writer` is the same for all of one start's mirror processes."""

    accepts = MIRROR.accepts

    def __init__(self, path: str, url: str, is_fresh: bool, writer: str) -> None:
        os.nice(10)
        self._folder, self._url, self._is_fresh = RunFolder(Path(path)), url, is_fresh
        self._writer = writer
        self._known = _Known()
        with contextlib.suppress(cattrs.BaseValidationError):
            self._known = cattrs.structure(read_json(self._folder.mirrored) or {}, _Known)
        self._written: Manifest | None = None
        self._mirrored: object = None
        """What the run folder held when the mirror was last found to be up to date."""
        self._verified_s = 0.0

    def receive(self, message: CatchUp | Look | Fetch) -> object:
        try:
            self._remote = Remote(self._url, self._folder.path)
        except (ImportError, ValueError) as error:
            return Refusal(f"--mirror cannot use that URL: {error}")
        try:
            if isinstance(message, CatchUp):
                return self._catch_up(message.is_last)
            return self._look(message) if isinstance(message, Look) else self._fetch(message.step)
        except JobError as error:
            return Refusal(str(error))

    def _read(self) -> Manifest:
        if manifest := self._remote.read():
            return manifest
        if self._written:  # It has been removed or damaged since we wrote it.
            with contextlib.suppress(JobError):
                if not (found := self._remote.survey()).id:
                    return found
            return attrs.evolve(self._written, writer="")
        return self._remote.survey()

    def _remember(self, **changes: Any) -> None:
        self._known = attrs.evolve(self._known, **changes)
        write_json(self._folder.mirrored, cattrs.unstructure(self._known))

    # At the start

    def _look(self, look: Look) -> int | None:
        manifest, record = self._read(), self._folder.recorded()
        steps = [step for step, _ in self._folder.reachable_checkpoints()]
        if steps and manifest.id not in ("", record.get("id", manifest.id)):
            raise JobError(
                "the mirror holds another run than the run folder does; name another URL, or "
                "another --run-dir to go on with the mirrored run"
            )
        listing = self._remote.listing()
        whole = [at for at, stamps in manifest.checkpoints.items() if is_whole(stamps, listing)]
        wanted = max(set(whole) - set(look.torn_there), default=None)
        if manifest.checkpoints and wanted is None and not steps:
            raise JobError(
                "every checkpoint on the mirror is damaged; put a whole copy back, or add --fresh "
                "to set them aside and start from step 0"
            )
        self._remember(looked=self._writer, torn=list(look.torn_there))
        own = max(set(steps) - set(look.torn_here), default=-1)
        is_later = (manifest.rewinds, wanted or 0) > (len(record.get("rewinds", ())), own)
        has_one = wanted is not None or not (steps or manifest.checkpoints)
        return (wanted or 0) if manifest.id and is_later and has_one else None

    def _fetch(self, step: int) -> bool:
        """False if that checkpoint is damaged. The run folder is then as it was.

        The checkpoint is put in place last, so that a start after a crash in between looks again.
        """
        folder, manifest = self._folder, self._read()
        stamps = manifest.checkpoints.get(step, {})
        target = self._inside(*PurePath(next(iter(stamps), "none")).parts[:2])
        draft = draft_of(target)
        for earlier in folder.checkpoints.glob(".step-*.partial"):
            _remove(earlier)
        for name, stamp in stamps.items():
            self._remote.get(name, stamp, draft / self._inside(name).relative_to(target))
        if _is_torn(draft):
            _remove(draft)
            return False
        self._set_own_aside(manifest)
        self._fetch_files(manifest)
        if os.path.lexists(target):
            folder.move_into(folder.unreadable, target)
        if stamps:
            draft.replace(target)
        self._remember(writer=manifest.writer, checkpoints=manifest.checkpoints)
        return True

    def _set_own_aside(self, manifest: Manifest) -> None:
        """This folder's checkpoints that are not of the history which it is about to take up."""
        folder = self._folder
        if manifest.rewinds > len(folder.recorded().get("rewinds", ())):  # It has missed one.
            folder.set_aside_after(-1, manifest.rewinds)
        for step, path in (
            folder.checkpoint_files() if manifest.writer != self._known.writer else ()
        ):
            if stamps_of(folder.path, path) != manifest.checkpoints.get(step):
                folder.move_into(folder.path / f"superseded-{self._writer}", path)

    def _fetch_files(self, manifest: Manifest) -> None:
        """One that is missing or damaged is no reason to do without the checkpoint."""
        folder, fetched = self._folder, set()
        for name, stamp in manifest.files.items():
            draft = draft_of(path := self._inside(name))
            with contextlib.suppress(FileNotFoundError):
                self._remote.get(name, stamp, draft)
                if path.suffix != ".json" or read_json(draft) is not None:
                    fetched.add(draft.replace(path))
            draft.unlink(missing_ok=True)
        if manifest.record or folder.record not in fetched:
            least = {"id": manifest.id} | (
                {"rewinds": [0] * manifest.rewinds} if manifest.rewinds else {}
            )
            folder.write_record(manifest.record or least)
        if folder.retention not in fetched:
            write_retention(folder, Retention(promised=tuple(manifest.checkpoints)))

    def _inside(self, *parts: str) -> Path:
        if (path := PurePath(*parts)).is_absolute() or ".." in path.parts:
            raise ValueError(f"mirror.json names {path}, which is outside the run folder")
        return self._folder.path / path

    # While the run goes on

    def _catch_up(self, is_last: bool) -> bool:
        """Copies one checkpoint. Returns whether there is more to do."""
        folder = self._folder
        record = folder.recorded()  # First, so that no checkpoint is of steps that were taken back.
        try:
            own = {at: stamps_of(folder.path, path) for at, path in folder.checkpoint_files()}
            own = {step: stamps for step, stamps in own.items() if stamps}
            is_due = is_last or time.monotonic() - self._verified_s > _VERIFY_S
            if "id" not in record or (self._mirrored == (record, own) and not is_due):
                return False
            has_more = self._update(record, own, is_news=is_last or self._mirrored != (record, own))
        except FileNotFoundError as error:
            if not str(error.filename).startswith(f"{folder.path}/"):
                raise
            return True  # It has just been pruned.
        self._mirrored, self._verified_s = None if has_more else (record, own), time.monotonic()
        return has_more

    def _update(self, record: dict[str, Any], own: dict[int, Stamps], is_news: bool) -> bool:
        manifest, rewinds = self._read(), record.get("rewinds", [])
        before, listed = json.dumps(cattrs.unstructure(manifest)), set(manifest.checkpoints)
        if manifest.writer != self._writer:
            manifest = self._take_over(manifest, record, own)
        if missed := rewinds[manifest.rewinds :]:
            later = [step for step in manifest.checkpoints if step > min(missed)]
            self._set_aside(manifest, later, self._folder.rewound(len(rewinds)).name)
            manifest.rewinds = len(rewinds)
        listing = self._remote.listing()
        good = {at for at in manifest.checkpoints if _is_intact(manifest, at, listing, at in own)}
        retention = self._retention()
        unwanted = retention.removable([*own, *good])
        new = [at for at in own if at not in unwanted and self._is_new(manifest, at, own, good)]
        copied = self._put_checkpoint(manifest, new[0], own[new[0]]) if new else []
        copied += self._put_files(manifest, listing, is_news)
        manifest.record = record
        if copied:
            listing = self._remote.listing()
            manifest.seals |= {name: listing[name].seal for name in copied if name in listing}
        if not new:  # A damaged copy must not count as one of the last few.
            damaged = set(retention.removable(manifest.checkpoints)) - good
            for step in {*retention.removable(good), *damaged}:
                del manifest.checkpoints[step]
        if json.dumps(cattrs.unstructure(manifest)) != before:
            self._write(manifest)
            found = {
                step_of(name.split("/")[1]) for name in listing if name.startswith("checkpoints/")
            }
            strays = {step for step in found if step is not None} - listed  # A killed writer's.
            strays &= set(retention.removable(good | strays))
            self._remote.remove_leftovers(manifest, (listed | strays) - manifest.checkpoints.keys())
        return bool(new)

    def _retention(self) -> Retention:
        """While the run folder has none that can be read, everything stays."""
        with contextlib.suppress(JobError):
            if self._folder.retention.exists():
                return read_retention(self._folder)
        return Retention(since=1 << 62)

    def _take_over(
        self, manifest: Manifest, record: dict[str, Any], own: dict[int, Stamps]
    ) -> Manifest:
        """Raises `JobError` if the mirror is somebody else's by now."""
        known, was = self._known, manifest.writer
        if manifest.id not in ("", record["id"]):
            if self._written or known.writer == self._writer:
                raise JobError(_TAKEN_OVER)
            if not self._is_fresh:
                raise JobError("it holds another run; name another URL")
            for name in (*manifest.files, "run.json"):
                self._remote.copy(name, f"earlier-{manifest.id}")
            self._set_aside(manifest, list(manifest.checkpoints), f"earlier-{manifest.id}")
            manifest = Manifest()
        elif manifest.id and known.looked != self._writer and not (self._written and not was):
            theirs = manifest.rewinds, max(manifest.checkpoints, default=0)
            if was != known.writer or theirs > (
                len(record.get("rewinds", ())),
                max(own, default=0),
            ):
                raise JobError(_TAKEN_OVER)
        self._set_aside(manifest, known.torn, "unreadable")
        if was:  # A manifest that names no writer cannot tell whose its checkpoints are.
            ours = known.checkpoints or {}
            others = [
                n for n, s in manifest.checkpoints.items() if s not in (ours.get(n), own.get(n))
            ]
            self._set_aside(manifest, others, f"superseded-{was}")
        if not manifest.id:
            manifest.id, manifest.rewinds = record["id"], len(record.get("rewinds", ()))
        manifest.writer, manifest.record = self._writer, record
        self._write(manifest, was)  # Before any checkpoint, which would pass for somebody else's.
        return manifest

    def _write(self, manifest: Manifest, expected: str | None = None) -> None:
        """A copy may have taken hours, in which another machine may have come."""
        now = self._remote.read()
        if now and now.writer not in (self._writer, expected):
            raise JobError(_TAKEN_OVER)
        names = {
            *manifest.files,
            *(name for each in manifest.checkpoints.values() for name in each),
        }
        manifest.seals = {name: seal for name, seal in manifest.seals.items() if name in names}
        self._remote.write(manifest)
        self._written = manifest
        self._remember(
            writer=self._writer, checkpoints=dict(manifest.checkpoints), looked="", torn=[]
        )

    def _is_new(
        self, manifest: Manifest, step: int, own: dict[int, Stamps], good: set[int]
    ) -> bool:
        """A good copy gives way only to a checkpoint that was written again, and is whole."""
        if step not in good:
            return True
        stamps, path = own[step], self._folder.path / next(iter(own[step]))
        if stamps == manifest.checkpoints[step]:
            return False
        is_folder = len(stamps) > 1  # Each writing gives its files other names.
        return (
            stamps.keys() != manifest.checkpoints[step].keys() if is_folder else not _is_torn(path)
        )

    def _put_checkpoint(self, manifest: Manifest, step: int, stamps: Stamps) -> list[str]:
        path = self._inside(*PurePath(next(iter(stamps))).parts[:2])
        # A file that is open outlasts its pruning. A folder might never get there whole.
        with holding(path) if path.is_dir() else contextlib.nullcontext():
            for name in sorted(stamps, key=lambda name: name.endswith(".metadata")):
                self._remote.put(name)
        if stamps_of(self._folder.path, path) in (stamps, {}):  # Or it has been written again.
            manifest.checkpoints[step] = stamps
        return list(stamps)

    def _put_files(
        self, manifest: Manifest, listing: dict[str, Stored], is_news: bool
    ) -> list[str]:
        """Without news, only damage is mended, since the metrics change all the time."""
        folder, copied = self._folder, []
        stamps = stamps_of(folder.path, *(folder.path / name for name in BESIDE_CHECKPOINTS))
        for name, stamp in stamps.items():
            is_sealed = name in listing and manifest.seals.get(name) == listing[name].seal
            if not is_sealed or (is_news and manifest.files.get(name) != stamp):
                self._remote.put(name)
                manifest.files[name] = stamp
                copied.append(name)
        for name in manifest.files.keys() - stamps.keys():
            del manifest.files[name]
            if (folder.private / PurePath(name).name).exists():  # It has been made private since.
                self._remote.remove(name)
        return copied

    def _set_aside(self, manifest: Manifest, steps: list[int], folder: str) -> None:
        """Copies these checkpoints. They go from their place after the next manifest."""
        for step in steps:
            for name in manifest.checkpoints.pop(step, ()):
                self._remote.copy(name, folder)


def _is_intact(manifest: Manifest, step: int, listing: dict[str, Stored], is_at_hand: bool) -> bool:
    """One that has only been touched is copied again if it can be, and otherwise believed."""
    stamps = manifest.checkpoints[step]
    if not is_whole(stamps, listing):
        return False
    seals = ((manifest.seals.get(name), listing[name].seal) for name in stamps)
    return not is_at_hand or all(was in (None, now) for was, now in seals)


def _is_torn(path: Path) -> bool:
    """A checkpoint file has checksums of its own. Those of a folder are checked as it is loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(entry.CRC for entry in archive.infolist()) and bool(archive.testzip())
    except (IsADirectoryError, FileNotFoundError):
        return False
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, zlib.error, OSError):
        return True


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()
