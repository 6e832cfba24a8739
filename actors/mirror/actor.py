"""The mirror's process: it copies checkpoints out of the run folder, and back into it.

Invariants:
- The manifest is read again before every change, and only the start that it names changes anything.
- A start takes the mirror over once, and only if it looked at it before it began, or nobody else
  has written to it. So the newest start wins, and a stale machine stops.
- What another machine has written, and this run folder has not gone on from, is set aside.
- A checkpoint is removed only after all that is to take its place has arrived.
"""

import os
from pathlib import Path

from tenure.actors.mirror.copying import Copier
from tenure.actors.mirror.fetching import Fetcher
from tenure.actors.mirror.link import MirrorLink
from tenure.actors.mirror.remote import Remote
from tenure.actors.runtime.actor import Actor
from tenure.actors.sidecars import MIRROR, CatchUp, Fetch, FindNewer
from tenure.job.errors import JobError, Refusal
from tenure.supervisor.records.folder import RunFolder


class Mirror(Actor):
    accepts = MIRROR.accepts

    def __init__(self, path: str, url: str, is_fresh: bool, writer: str) -> None:
        os.nice(10)
        self._link, self._url = MirrorLink(RunFolder(Path(path)), writer), url
        self._fetcher, self._copier = Fetcher(self._link), Copier(self._link, is_fresh)

    def receive(self, message: CatchUp | FindNewer | Fetch) -> object:
        try:
            self._link.remote = Remote(self._url, self._link.folder.path)
        except (ImportError, ValueError) as error:
            return Refusal(f"--mirror cannot use that URL: {error}")
        try:
            if isinstance(message, CatchUp):
                return self._copier.catch_up(message.is_last)
            if isinstance(message, FindNewer):
                return self._fetcher.look(message)
            return self._fetcher.fetch(message.step)
        except JobError as error:
            return Refusal(str(error))
