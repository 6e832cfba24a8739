"""This module keeps the mirror up to date with the run folder while the run goes on.

It works in rounds of at most one checkpoint each, newest first. It also checks the mirror now and
then, and copies again whatever has been removed or damaged there.
"""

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
    """Copies a run folder to its mirror, and prunes the mirror by the run's retention rules.

    In its methods, `record` is the folder's `run.json`, and `own` has the stamps of the folder's
    checkpoints by step. With `is_fresh`, another run on the mirror is set aside, not refused.
    """

    def __init__(self, link: MirrorLink, is_fresh: bool) -> None:
        self._link, self._folder, self._is_fresh = link, link.folder, is_fresh
        self._mirrored: object = None
        """What the run folder held when the mirror was last found to be up to date."""
        self._verified_s = 0.0

    def catch_up(self, is_last: bool) -> bool:
        """Does one round if it is due, and returns whether there is more to do."""
        folder = self._folder
        # The record is read first, so that no checkpoint below is from before one of its rewinds.
        record = folder.recorded()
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
        self._mirrored = None if has_more else (record, own)
        self._verified_s = time.monotonic()
        return has_more

    def _update(self, record: dict[str, Any], own: dict[int, Stamps], is_news: bool) -> bool:
        """Does one round, and returns whether it copied a checkpoint.

        Files go up first, then the manifest, and only then is anything deleted. So the manifest
        never lists what is not there. `is_news` says that this is more than a routine check.
        """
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
            self._remove_unlisted(manifest, listing, listed, good, retention)
        return bool(new)

    def _remove_unlisted(
        self,
        manifest: Manifest,
        listing: dict[str, Stored],
        listed_before: set[int],
        good: set[int],
        retention: Retention,
    ) -> None:
        """Deletes what the new manifest has dropped, and what a killed writer never listed."""
        names = (name.split("/")[1] for name in listing if name.startswith("checkpoints/"))
        strays = {step for step in map(step_of, names) if step is not None} - listed_before
        strays &= set(retention.removable(good | strays))
        dropped = (listed_before | strays) - manifest.checkpoints.keys()
        self._link.remote.remove_leftovers(manifest, dropped)

    def _retention(self) -> Retention:
        """Returns the run's rules. While they cannot be read, every checkpoint stays."""
        with contextlib.suppress(JobError):
            if self._folder.retention.exists():
                return read_retention(self._folder)
        return Retention(since=1 << 62)

    def _take_over(
        self, manifest: Manifest, record: dict[str, Any], own: dict[int, Stamps]
    ) -> Manifest:
        """Makes this start the mirror's writer. Raises `JobError` if it is somebody else's."""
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
        elif manifest.id and self._is_stale(manifest, record, own):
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

    def _is_stale(self, manifest: Manifest, record: dict[str, Any], own: dict[int, Stamps]) -> bool:
        """Says whether another start of this run has used the mirror unknown to this one."""
        link = self._link
        if link.known.looked == link.writer:
            return False  # This start saw what the mirror held before it began.
        if link.written and not manifest.writer:
            return False  # This start wrote the manifest, which has been lost since.
        theirs = manifest.rewinds, max(manifest.checkpoints, default=0)
        ours = len(record.get("rewinds", ())), max(own, default=0)
        return manifest.writer != link.known.writer or theirs > ours

    def _write(self, manifest: Manifest, expected: str | None = None) -> None:
        """Writes the manifest, unless its writer is neither this start nor the `expected` one.

        A copy may have taken hours, during which another machine may have taken the mirror over.
        """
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
        """Says whether a checkpoint must be copied.

        A good copy gives way only to a checkpoint that has been written again and is whole.
        """
        if step not in good:
            return True
        stamps, path = own[step], self._folder.path / next(iter(own[step]))
        if stamps == manifest.checkpoints[step]:
            return False
        if len(stamps) > 1:  # Each writing of a folder gives its files other names.
            return stamps.keys() != manifest.checkpoints[step].keys()
        return not is_torn(path)

    def _put_checkpoint(self, manifest: Manifest, step: int, stamps: Stamps) -> list[str]:
        """Uploads a checkpoint, lists it in the manifest, and returns the names of its files."""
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
        """Uploads the run's records, and returns the names of those that it has uploaded.

        A routine check only mends damage, since the metrics change all the time.
        """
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
        """Copies checkpoints to another folder of the mirror, and drops them from the manifest."""
        for step in steps:
            for name in manifest.checkpoints.pop(step, ()):
                self._link.remote.copy(name, folder)


def _is_intact(manifest: Manifest, step: int, listing: dict[str, Stored], is_at_hand: bool) -> bool:
    """Says whether the mirror's copy of a checkpoint can be counted on.

    A copy that somebody has touched without changing its size is doubtful. It counts only if the
    run folder no longer has the original (`is_at_hand`) to copy again.
    """
    stamps = manifest.checkpoints[step]
    if not is_whole(stamps, listing):
        return False
    seals = ((manifest.seals.get(name), listing[name].seal) for name in stamps)
    return not is_at_hand or all(was in (None, now) for was, now in seals)
