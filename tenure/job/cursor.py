"""Where a run stands in data whose steps and epochs are not all alike.

Every step has the same number of *places*, and so of sample IDs. A place may be empty, which makes
a short step. With a batch sampler a place holds a whole microbatch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

_DIGEST_SUM = (1 << 32) - 1
_TELLING_ITEMS = 4  # Fewer may be equal by chance.
LANE_SPAN = 1 << 44
"""In a slot's header, a stream's item has its lane times this, plus its position, for an index."""


def filled_before(place: int, places: int, count: int) -> int:
    """How many of a step's `count` samples come before this place. They are spread out evenly."""
    return -(-place * count // places)


def extend_digest(digest: int, checksum: int) -> int:
    """A lane's digest after one more item. Its low half does not depend on the items' order."""
    ordered = ((digest >> 32) * 1_000_003 + (checksum >> 32)) & 0x7FFFFFFF
    return ordered << 32 | (digest + checksum) & _DIGEST_SUM


class LaneMark(NamedTuple):
    """What the run has taken from one lane in this epoch."""

    lane: int
    position: int = 0
    digest: int = 0
    is_served: bool = False
    """It has had its turn in the present round."""
    is_ended: bool = False


class Bookmark(NamedTuple):
    """A lane's own state at a position. It only saves time: reading from the start also works."""

    lane: int
    epoch: int
    position: int
    digest: int
    state: str


@attrs.frozen
class Replaying:
    """A lane is being read up to where the run stands. It has arrived when `done` is `total`."""

    lane: int
    done: int
    total: int
    reason: str


@attrs.frozen
class Diverged:
    """A lane has been read again up to `position`, and gave other items than before."""

    lane: int
    epoch: int
    position: int
    found: int
    """How many items it had, up to there."""


@attrs.frozen(slots=False)
class Shape:
    """What a step has turned out to hold: for one rank, or for all."""

    samples: int
    ends_epoch: bool = False
    is_exhausted: bool = False
    """This host has nothing more for the epoch, which goes on while any other has."""
    is_thin: bool = False
    """Some rank has no sample."""
    lanes: tuple[LaneMark, ...] = ()
    bookmarks: tuple[Bookmark, ...] = ()

    @classmethod
    def of(cls, shares: Sequence["Shape"]) -> "Shape":
        return cls(
            sum(each.samples for each in shares),
            any(each.ends_epoch for each in shares) or all(each.is_exhausted for each in shares),
            is_thin=not all(each.samples for each in shares),
            lanes=tuple(sorted(mark for each in shares for mark in each.lanes)),
            bookmarks=tuple(bookmark for each in shares for bookmark in each.bookmarks),
        )

    def twins(self) -> tuple[int, int] | None:
        """Two lanes that have given the same items: in any order, if the epoch ends here."""
        seen: dict[tuple[int, int], int] = {}
        for lane, position, digest, _, _ in self.lanes:
            key = position, digest & _DIGEST_SUM if self.ends_epoch else digest
            if position >= _TELLING_ITEMS and seen.setdefault(key, lane) != lane:
                return seen[key], lane
        return None


@attrs.frozen(slots=False)
class Cursor:
    """It moves only where epochs end unannounced: in a stream, or under a batch sampler."""

    epoch: int = 0
    """The next step's."""
    start: int = 0
    """How many steps came before that epoch."""
    lanes: tuple[LaneMark, ...] = ()
    """After the last step, which may have ended the epoch before."""

    def after(self, step: int, shape: Shape) -> "Cursor":
        if shape.ends_epoch:
            return Cursor(self.epoch + 1, step, shape.lanes)
        return Cursor(self.epoch, self.start, shape.lanes)

    def to_plain(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "start": self.start, "lanes": list(map(list, self.lanes))}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Cursor":
        return cls(plain["epoch"], plain["start"], tuple(map(LaneMark._make, plain["lanes"])))
