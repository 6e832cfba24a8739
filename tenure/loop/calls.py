"""This module has the ranks agree on each call of `evaluation.map`, and on when there are no more.

Every rank meets the others before and after each call, also if it fails, and once more when
`evaluate` returns. So if one rank skips a call, or catches an error that only it had, the run fails
with a clear error. Otherwise the ranks would wait for each other for ever.
"""

import itertools
import zlib

from tenure.job.errors import JobError
from tenure.loop.group import Group
from tenure.loop.interfaces import BatchSource, CommitChannel

_NO_MORE = -1


class PeerFailed(JobError):
    """A call of `map` failed on another rank. If that rank dies of it, its error is the run's."""


class MapCalls:
    """Numbers the calls of `map` in one evaluation, and checks that all ranks make the same."""

    def __init__(self, group: Group, batches: BatchSource, channel: CommitChannel) -> None:
        self.counted: dict[str, int] = {}
        """How many samples each evaluation set turned out to have when it was mapped."""
        self._group = group
        self._batches = batches
        self._channel = channel
        self._numbers = itertools.count()
        self._disagreement = ""
        """Why the ranks are out of step, once they are. Every later call raises it."""

    def begin(self) -> int:
        """Returns the number of a new call."""
        self._check()
        return next(self._numbers)

    def meet(self, call: int, source: str, failed: bool = False) -> None:
        """Waits for the other ranks, and raises unless they are at the same call.

        With `failed` it only notes a disagreement, since the caller is raising its own error.
        """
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
        """Notes a failed call without meeting the others, who may be stuck in a collective."""
        self._disagreement = (
            "evaluation.map failed under a sharded model, and evaluate went on; catch the error "
            "inside the function that is mapped"
        )

    def close(self) -> None:
        """Checks, once `evaluate` has returned, that no other rank makes a further call."""
        self._check()
        self._exchange(_NO_MORE, "", failed=False)
        self._check()

    def _check(self) -> None:
        if self._disagreement:
            raise JobError(self._disagreement)

    def _exchange(self, call: int, source: str, failed: bool) -> list[int]:
        """Compares this call with the other ranks', and returns the ranks on which it failed."""
        self._batches.release_abandoned()  # Another rank may be waiting for those slots.
        own = [call, zlib.crc32(source.encode()), failed]
        answers = self._group.exchange(own, self._channel.idle)
        if any(answer[:2] != own[:2] for answer in answers):
            self._disagreement = (
                "every rank must make the same calls of evaluation.map, in one order; call it on "
                "every rank, and put only the use of its result under `if run.rank == 0`"
            )
        return [rank for rank, (_, _, has_failed) in enumerate(answers) if has_failed]
