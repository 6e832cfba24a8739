"""This module lets a start continue from the mirror, if that is ahead of the run folder."""

import contextlib
import os
from pathlib import PurePath
from typing import Any

from tenure.actors.mirror.link import MirrorLink, is_torn
from tenure.actors.mirror.protocol import FindNewer
from tenure.actors.mirror.remote import Manifest, is_whole, stamps_of
from tenure.job.errors import JobError
from tenure.state import store
from tenure.state.drafts import draft_of
from tenure.supervisor.policy.retention import Retention
from tenure.supervisor.records.folder import read_json
from tenure.supervisor.records.retention import write_retention


class Fetcher:
    """Compares the mirror with the run folder, and copies a checkpoint back from it."""

    def __init__(self, link: MirrorLink) -> None:
        self._link, self._folder = link, link.folder

    def look(self, look: FindNewer) -> int | None:
        """Returns the step to fetch, if any. Raises `JobError` if the mirror cannot be used."""
        manifest, record = self._link.read(), self._folder.recorded()
        steps = [step for step, _ in self._folder.reachable_checkpoints()]
        if steps and manifest.id not in ("", record.get("id", manifest.id)):
            raise JobError(
                "the mirror holds another run than the run folder does; name another URL, or "
                "another --name to go on with the mirrored run"
            )
        listing = self._link.remote.listing()
        whole = [at for at, stamps in manifest.checkpoints.items() if is_whole(stamps, listing)]
        wanted = max(set(whole) - set(look.torn_there), default=None)
        if manifest.checkpoints and wanted is None and not steps:
            raise JobError(
                "every checkpoint on the mirror is damaged; put a whole copy back, or add --fresh "
                "to set them aside and start from step 0"
            )
        self._link.remember(looked=self._link.writer, torn=list(look.torn_there))
        own = max(set(steps) - set(look.torn_here), default=-1)
        # After a rewind the run is at an earlier step, so the count of rewinds comes first.
        is_later = (manifest.rewinds, wanted or 0) > (len(record.get("rewinds", ())), own)
        # With no checkpoint on either side, the run's records are still worth fetching.
        is_of_use = wanted is not None or not (steps or manifest.checkpoints)
        if manifest.id and is_later and is_of_use:
            return wanted or 0
        return None

    def fetch(self, step: int) -> bool:
        """Fetches a checkpoint and the run's records. Returns False if the checkpoint is torn.

        The run folder is then left as it was. The checkpoint is put in place last, so that a start
        after a crash in between fetches again.
        """
        folder, manifest = self._folder, self._link.read()
        stamps = manifest.checkpoints.get(step, {})
        target = self._link.inside(*PurePath(next(iter(stamps), "none")).parts[:2])
        draft = draft_of(target)
        folder.store.remove_step_drafts()
        for name, stamp in stamps.items():
            self._link.remote.get(name, stamp, draft / self._link.inside(name).relative_to(target))
        if is_torn(draft):
            store.remove(draft)
            return False
        self._set_own_aside(manifest)
        self._fetch_files(manifest)
        if os.path.lexists(target):
            folder.move_into(folder.unreadable, target)
        if stamps:
            draft.replace(target)
        self._link.remember(writer=manifest.writer, checkpoints=manifest.checkpoints)
        return True

    def _set_own_aside(self, manifest: Manifest) -> None:
        """Moves away this folder's checkpoints that are not of the history that the mirror has."""
        folder = self._folder
        if manifest.rewinds > len(folder.recorded().get("rewinds", ())):  # It has missed one.
            folder.set_aside_after(-1, manifest.rewinds)
        if manifest.writer == self._link.known.writer:
            return
        for step, path in folder.checkpoint_files():
            if stamps_of(folder.path, path) != manifest.checkpoints.get(step):
                folder.move_into(folder.path / f"superseded-{self._link.writer}", path)

    def _fetch_files(self, manifest: Manifest) -> None:
        """Fetches the run's records. A missing or damaged one does not cost the checkpoint."""
        folder, fetched = self._folder, set()
        for name, stamp in manifest.files.items():
            draft = draft_of(path := self._link.inside(name))
            with contextlib.suppress(FileNotFoundError):
                self._link.remote.get(name, stamp, draft)
                if path.suffix != ".json" or read_json(draft) is not None:
                    fetched.add(draft.replace(path))
            draft.unlink(missing_ok=True)
        if manifest.record or folder.record not in fetched:
            least: dict[str, Any] = {"id": manifest.id}
            if manifest.rewinds:  # Their steps are not known, only how many there were.
                least["rewinds"] = [0] * manifest.rewinds
            folder.write_record(manifest.record or least)
        if folder.retention not in fetched:
            write_retention(folder, Retention(promised=tuple(manifest.checkpoints)))
