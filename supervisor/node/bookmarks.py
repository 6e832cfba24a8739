"""Keeps the saved iterator states, or bookmarks, of a stream's lanes.

They spare a resumed lane from being read again from the start of its epoch. Every host hears of
every lane's bookmarks, so any checkpoint and any returning host has them all.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tenure.job.cursor import Bookmark, Cursor

_CHECKED_ITEMS = 16
"""A bookmark is used only if at least this many items lie between it and the wanted position.

A stream's `state_dict` may leave something out. The worker finds that out only by reading on from
the bookmark, and comparing the lane's digest with the one on record.
"""


class Bookmarks:
    """The bookmarks that the supervisor holds, by lane, epoch and position."""

    def __init__(self) -> None:
        self._by_lane: dict[int, dict[tuple[int, int], Bookmark]] = defaultdict(dict)

    def add(self, bookmarks: Iterable[Sequence[Any]]) -> None:
        """Takes bookmarks from a commit, or from a checkpoint, where they are plain lists."""
        for bookmark in map(Bookmark._make, bookmarks):
            self._by_lane[bookmark.lane][bookmark.epoch, bookmark.position] = bookmark

    def find(self, wanted: Bookmark) -> Bookmark | None:
        """Returns the nearest bookmark from which the wanted position can be reached, if any."""
        own, last = self._by_lane[wanted.lane], wanted.position - _CHECKED_ITEMS
        keys = [key for key in own if key[0] == wanted.epoch and key[1] <= last]
        return own[max(keys)] if keys else None

    def leading_to(self, cursor: Cursor) -> list[Bookmark]:
        """Returns the bookmarks that a run which resumes at this cursor would use."""
        wanted = (Bookmark(mark.lane, cursor.epoch, mark.position, 0, "") for mark in cursor.lanes)
        return list(filter(None, map(self.find, wanted)))

    def forget_before(self, cursor: Cursor) -> None:
        """Drops the bookmarks that no run at this cursor, or beyond it, would use."""
        needed = {each.lane: each.position for each in self.leading_to(cursor)}
        for lane, own in self._by_lane.items():
            for key in [key for key in own if key < (cursor.epoch, needed.get(lane, 0))]:
                del own[key]
