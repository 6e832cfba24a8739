"""This module is the mirror's process, which copies checkpoints out of a run folder and back.

A mirror is the place that `--mirror` names, such as a bucket. It lets a run continue on another
machine. Its *manifest* lists its checkpoints and names its *writer*, the one start of the run that
may change it.

Invariants:
- The manifest is read again before every change, and only its writer changes anything.
- A start takes the mirror over once, and only if it looked at the mirror before it began or nobody
  else has written to it. So the newest start wins, and a stale machine stops.
- What another machine has written is set aside, unless this run folder has continued from it.
- A checkpoint is removed only after all that is to take its place has arrived.
"""

import os
from pathlib import Path

from tenure.actors.mirror.copying import Copier
from tenure.actors.mirror.fetching import Fetcher
from tenure.actors.mirror.link import MirrorLink
from tenure.actors.mirror.protocol import MIRROR, Fetch, FindNewer
from tenure.actors.mirror.remote import Remote
from tenure.actors.runtime.actor import Actor
from tenure.actors.sidecars import CatchUp
from tenure.job.errors import JobError, Refusal
from tenure.supervisor.records.folder import RunFolder


class Mirror(Actor):
    """Answers the supervisor's requests: to look for a newer checkpoint, to fetch, or to copy."""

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
