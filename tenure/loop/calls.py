"""The ranks' agreement on each call of `evaluation.map`, and on when there are no more.

Every rank meets the others before and after each call, also if it fails, and when `evaluate`
returns. So a rank that skips a call, or catches an error that only it had, gives an error
and not a hang.
"""

import itertools
import zlib

from tenure.job.errors import JobError
from tenure.loop.group import Group
from tenure.loop.interfaces import BatchSource, CommitChannel

_NO_MORE = -1


class PeerFailed(JobError):
    """The call failed on another rank. If that rank dies of it, its error is the run's."""


class MapCalls:
    def __init__(self, group: Group, batches: BatchSource, channel: CommitChannel) -> None:
        self.counted: dict[str, int] = {}
        """How many samples each set that has been mapped had."""
        self._group = group
        self._batches = batches
        self._channel = channel
        self._numbers = itertools.count()
        self._disagreement = ""

    def begin(self) -> int:
        self._check()
        return next(self._numbers)

    def meet(self, call: int, source: str, failed: bool = False) -> None:
        """Raises unless the others made this call too. If it `failed`, the caller is raising."""
        failures = self._exchange(call, source, failed)
        if failures and len(failures) < self._group.ranks:
            self._disagreement = (
                f"evaluation.map failed on rank {failures[0]} and not on all ranks, and evaluate "
                "went on; catch the error inside the function that is mapped"
            )
            if not failed:
                raise PeerFailed(self._disagreement)
        if not failed:
            self._check()

    def give_up(self) -> None:
        """The call has failed where the others may be within a collective, and cannot be met."""
        self._disagreement = (
            "evaluation.map failed under a sharded model, and evaluate went on; catch the error "
            "inside the function that is mapped"
        )

    def close(self) -> None:
        self._check()
        self._exchange(_NO_MORE, "", False)
        self._check()

    def _check(self) -> None:
        if self._disagreement:  # It stands, even if `evaluate` has caught it.
            raise JobError(self._disagreement)

    def _exchange(self, call: int, source: str, failed: bool) -> list[int]:
        """Returns the ranks on which the call failed."""
        self._batches.release_abandoned()  # A peer may be waiting for those slots.
        said = self._group.exchange([call, zlib.crc32(source.encode()), failed], self._channel.idle)
        if any(each[:2] != said[0][:2] for each in said):
            self._disagreement = (
                "every rank must make the same calls of evaluation.map, in one order"
            )
        return [rank for rank, each in enumerate(said) if each[2]]
