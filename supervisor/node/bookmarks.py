"""The states that the lanes of a stream have reported, which spare reading them from the start.

Every host hears of every lane's, so any checkpoint and any returning host has them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tenure.job.cursor import Bookmark, Cursor

_PROOF = 16
"""A state is used only if at least this many recorded items follow it, and so can vouch for it."""


class Bookmarks:
    def __init__(self) -> None:
        self._by_lane: dict[int, dict[tuple[int, int], Bookmark]] = defaultdict(dict)

    def add(self, bookmarks: Iterable[Sequence[Any]]) -> None:
        for bookmark in map(Bookmark._make, bookmarks):
            self._by_lane[bookmark.lane][bookmark.epoch, bookmark.position] = bookmark

    def find(self, wanted: Bookmark) -> Bookmark | None:
        """The nearest from which to reach this position."""
        own, last = self._by_lane[wanted.lane], wanted.position - _PROOF
        keys = [key for key in own if key[0] == wanted.epoch and key[1] <= last]
        return own[max(keys)] if keys else None

    def leading_to(self, cursor: Cursor) -> list[Bookmark]:
        wanted = (Bookmark(mark.lane, cursor.epoch, mark.position, 0, "") for mark in cursor.lanes)
        return list(filter(None, map(self.find, wanted)))

    def forget_before(self, cursor: Cursor) -> None:
        needed = {each.lane: each.position for each in self.leading_to(cursor)}
        for lane, own in self._by_lane.items():
            for key in [key for key in own if key < (cursor.epoch, needed.get(lane, 0))]:
                del own[key]
