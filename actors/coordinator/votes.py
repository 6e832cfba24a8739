"""This module combines ranks' votes on their way to host 0's coordinator, with no I/O.

Each host's coordinator combines those of its own ranks. The store relay at the head of a group of
hosts combines the group's, and host 0's relay combines those of all the groups.

Invariants:
- The coordinator gives the same commands as it would for the ranks' own votes.
- The logged means have the same bits, however the ranks are divided among hosts. Addition of floats
  is not associative, so a combined vote carries each rank's sums, and they are added in rank order.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import attrs

from tenure.actors.coordinator.protocol import Arrival, Finished, Ready, Sums
from tenure.job.cursor import Shape

Vote = TypeVar("Vote", Finished, Ready)


class VoteCombiner:
    """A `VoteCombiner` holds the votes of some ranks until all of them have voted.

    Nothing is delayed by that, since the coordinator can act only on the last vote.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._finished: list[Finished] = []
        self._ready: list[Ready] = []
        self._finished_ranks = self._ready_ranks = 0

    def handle(self, vote: Finished | Ready) -> list[Finished | Ready]:
        """Returns the votes to send on, which is none while some are missing."""
        if isinstance(vote, Finished):
            self._finished.append(vote)
            self._finished_ranks += vote.ranks
            if self._finished_ranks < self._ranks:
                return []
            self._finished_ranks = 0
            return [*self._release_finished()]
        self._ready.append(vote)
        self._ready_ranks += vote.ranks
        if self._ready_ranks < self._ranks:
            return []
        ready, self._ready, self._ready_ranks = self._ready, [], 0
        # There must be no `Go` while any rank waits to hear that an evaluation is agreed.
        return [*self._release_finished(), *map(_all_ready, _runs(ready, lambda each: each.step))]

    def _release_finished(self) -> Iterator[Finished]:
        votes, self._finished = self._finished, []
        return map(combined, _runs(votes, operator.attrgetter("step", "evaluation", "left")))


def combined(votes: Sequence[Finished]) -> Finished:
    """Returns the vote that stands for these, which are of consecutive ranks and in their order."""
    if len(votes) == 1:
        return votes[0]
    logged: Sums = {}
    addends: dict[str, list[float]] = {}
    for vote in votes:
        for name, (total, count) in vote.logged.items():
            if before := logged.get(name):
                logged[name] = before[0], before[1] + count
                addends[name].append(total)
            else:
                logged[name], addends[name] = (total, count), []
            if vote.addends:
                addends[name] += vote.addends.get(name, ())
    return attrs.evolve(
        votes[0],
        logged=logged,
        addends=addends,
        stop=any(vote.stop for vote in votes),
        left=any(vote.left for vote in votes),
        can_snapshot=all(vote.can_snapshot for vote in votes),
        ranks=sum(vote.ranks for vote in votes),
        # If one vote has no arrivals, the combined vote has none.
        arrivals=tuple(map(_latest, zip(*(vote.arrivals for vote in votes), strict=False))),
    )


def _latest(arrivals: Sequence[Arrival]) -> Arrival:
    """Returns the latest of these arrivals at one place, with all the rest among its others."""
    latest = max(arrivals, key=operator.attrgetter("least_us"))
    return attrs.evolve(
        latest,
        others=sum(each.others + 1 for each in arrivals) - 1,
        others_most_us=sum(each.others_most_us + each.most_us for each in arrivals)
        - latest.most_us,
    )


def logged_means(vote: Finished) -> dict[str, float]:
    """Returns the mean of each number that the vote's ranks have logged."""
    addends = vote.addends or {}
    # The built-in `sum` would not do, since it rounds differently from Python 3.12 on.
    return {
        name: functools.reduce(operator.add, addends.get(name, ()), 0.0 + first) / count
        for name, (first, count) in vote.logged.items()
    }


def _all_ready(votes: Sequence[Ready]) -> Ready:
    share = None
    if shares := [vote.share for vote in votes if vote.share]:
        # That these ranks have run out does not end the epoch, unless all the others have too.
        share = attrs.evolve(
            Shape.of(shares),
            ends_epoch=any(each.ends_epoch for each in shares),
            is_exhausted=all(each.is_exhausted for each in shares),
        )
    return attrs.evolve(votes[0], share=share, ranks=sum(vote.ranks for vote in votes))


def _runs(votes: list[Vote], subject: Callable[[Vote], object]) -> list[list[Vote]]:
    """Sorts votes into runs of consecutive ranks that have voted on the same thing."""
    runs: list[list[Vote]] = []
    following = None
    for vote in sorted(votes, key=operator.attrgetter("rank")):
        if (vote.rank, subject(vote)) != following:
            runs.append([])
        runs[-1].append(vote)
        following = vote.rank + vote.ranks, subject(vote)
    return runs
