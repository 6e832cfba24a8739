"""This module prepares the scratch folder of a replay, which leads to a rewind's or a fork's step.

A replay takes steps again whose files are on the disk already. Code that finds the name of its
checkpoint taken, as Lightning does, would choose another, and keep that name in its state.
"""

import os
from pathlib import Path

from tenure.files.disk import Disk
from tenure.files.fork_disk import disk_of
from tenure.files.journal import Order, tails_of
from tenure.files.records import FileRecords
from tenure.files.rules import ForkRules
from tenure.files.scratch import Scratch


def hide_later_files(run: FileRecords, fork: ForkRules | None, start: Order, folder: str) -> None:
    """Hides the files that a run made after `start` from a replay that begins there.

    `folder` is the replay's scratch folder, and `fork` has the run's rules if that is a fork.
    """
    scratch, disk = Scratch(Disk(), folder), disk_of(run.directory, fork)
    for _, _, tail in tails_of(run, start):
        for change in tail.first.values():
            if change.size is None:
                scratch.hide(path := disk.path_of(change.place))
                if os.path.isfile(own := scratch.place_of(path)):  # A failed replay made it.
                    Path(own).unlink(missing_ok=True)
