"""While the run goes on: keeps the mirror up to date with the run folder, and mends it."""

import contextlib
import json
import time
from pathlib import PurePath
from typing import Any

import cattrs

from tenure.actors.mirror.link import MirrorLink, is_torn
from tenure.actors.mirror.remote import (
    BESIDE_CHECKPOINTS,
    Manifest,
    Stamps,
    Stored,
    is_whole,
    stamps_of,
)
from tenure.job.errors import JobError
from tenure.state.store import holding_if_folder, in_copying_order, step_of
from tenure.supervisor.policy.retention import Retention
from tenure.supervisor.records.retention import read_retention

_VERIFY_S = 30.0
_TAKEN_OVER = (
    "another machine has taken the run on and writes to it, so this one leaves it alone; stop this "
    "run if that machine is the one that is meant to train"
)


class Copier:
    def __init__(self, link: MirrorLink, is_fresh: bool) -> None:
        self._link, self._folder, self._is_fresh = link, link.folder, is_fresh
        self._mirrored: object = None
        """What the run folder held when the mirror was last found to be up to date."""
        self._verified_s = 0.0

    def catch_up(self, is_last: bool) -> bool:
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
        manifest, rewinds = self._link.read(), record.get("rewinds", [])
        before, listed = json.dumps(cattrs.unstructure(manifest)), set(manifest.checkpoints)
        if manifest.writer != self._link.writer:
            manifest = self._take_over(manifest, record, own)
        if missed := rewinds[manifest.rewinds :]:
            later = [step for step in manifest.checkpoints if step > min(missed)]
            self._set_aside(manifest, later, self._folder.rewound(len(rewinds)).name)
            manifest.rewinds = len(rewinds)
        listing = self._link.remote.listing()
        good = {at for at in manifest.checkpoints if _is_intact(manifest, at, listing, at in own)}
        retention = self._retention()
        unwanted = retention.removable([*own, *good])
        new = [at for at in own if at not in unwanted and self._is_new(manifest, at, own, good)]
        copied = self._put_checkpoint(manifest, new[0], own[new[0]]) if new else []
        copied += self._put_files(manifest, listing, is_news)
        manifest.record = record
        if copied:
            listing = self._link.remote.listing()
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
            self._link.remote.remove_leftovers(
                manifest, (listed | strays) - manifest.checkpoints.keys()
            )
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
        known, was = self._link.known, manifest.writer
        if manifest.id not in ("", record["id"]):
            if self._link.written or known.writer == self._link.writer:
                raise JobError(_TAKEN_OVER)
            if not self._is_fresh:
                raise JobError("it holds another run; name another URL")
            for name in (*manifest.files, "run.json"):
                self._link.remote.copy(name, f"earlier-{manifest.id}")
            self._set_aside(manifest, list(manifest.checkpoints), f"earlier-{manifest.id}")
            manifest = Manifest()
        elif (
            manifest.id
            and known.looked != self._link.writer
            and not (self._link.written and not was)
        ):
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
        manifest.writer, manifest.record = self._link.writer, record
        self._write(manifest, was)  # Before any checkpoint, which would pass for somebody else's.
        return manifest

    def _write(self, manifest: Manifest, expected: str | None = None) -> None:
        """A copy may have taken hours, in which another machine may have come."""
        now = self._link.remote.read()
        if now and now.writer not in (self._link.writer, expected):
            raise JobError(_TAKEN_OVER)
        names = {
            *manifest.files,
            *(name for each in manifest.checkpoints.values() for name in each),
        }
        manifest.seals = {name: seal for name, seal in manifest.seals.items() if name in names}
        self._link.remote.write(manifest)
        self._link.written = manifest
        self._link.remember(
            writer=self._link.writer, checkpoints=dict(manifest.checkpoints), looked="", torn=[]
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
            stamps.keys() != manifest.checkpoints[step].keys() if is_folder else not is_torn(path)
        )

    def _put_checkpoint(self, manifest: Manifest, step: int, stamps: Stamps) -> list[str]:
        path = self._link.inside(*PurePath(next(iter(stamps))).parts[:2])
        with holding_if_folder(path):
            for name in in_copying_order(stamps):
                self._link.remote.put(name)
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
                self._link.remote.put(name)
                manifest.files[name] = stamp
                copied.append(name)
        for name in manifest.files.keys() - stamps.keys():
            del manifest.files[name]
            if (folder.private / PurePath(name).name).exists():  # It has been made private since.
                self._link.remote.remove(name)
        return copied

    def _set_aside(self, manifest: Manifest, steps: list[int], folder: str) -> None:
        """Copies these checkpoints. They go from their place after the next manifest."""
        for step in steps:
            for name in manifest.checkpoints.pop(step, ()):
                self._link.remote.copy(name, folder)


def _is_intact(manifest: Manifest, step: int, listing: dict[str, Stored], is_at_hand: bool) -> bool:
    """One that has only been touched is copied again if it can be, and otherwise believed."""
    stamps = manifest.checkpoints[step]
    if not is_whole(stamps, listing):
        return False
    seals = ((manifest.seals.get(name), listing[name].seal) for name in stamps)
    return not is_at_hand or all(was in (None, now) for was, now in seals)
