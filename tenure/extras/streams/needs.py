"""This module has `Needs`, and works out what all of a job's objectives need together."""

from collections.abc import Iterable, Mapping, Sequence

import attrs

from tenure.job.declaration import whole
from tenure.job.errors import JobError


@attrs.frozen(init=False)
class Needs:
    """`Needs` says what one objective reads from one stream.

    Args:
        variables: The names of the variables, at least one.
        window: How many consecutive time steps a sample has. It may be a schedule by epoch, which
            must begin at epoch 0: `{0: 2, 5: 4}` is 2 time steps, and 4 from epoch 5 on.

    Raises:
        JobError: There is no variable, or the window is not valid.
    """

    variables: tuple[str, ...]
    schedule: tuple[tuple[int, int], ...]
    """The pairs (first epoch, window), in the order of their epochs."""

    def __init__(self, variables: Iterable[str], window: int | Mapping[int, int] = 1) -> None:
        names = (variables,) if isinstance(variables, str) else tuple(dict.fromkeys(variables))
        if not names:
            raise JobError("Needs has no variables; name at least one")
        steps = window if isinstance(window, Mapping) else {0: window}
        schedule = sorted((whole("an epoch", e, 0), whole("a window", w)) for e, w in steps.items())
        if not schedule or schedule[0][0] != 0:
            raise JobError(f"a window schedule must begin at epoch 0, unlike {window!r}")
        self.__attrs_init__(names, tuple(schedule))

    def window_at(self, epoch: int) -> int:
        """Returns the number of time steps in a sample of this epoch."""
        return next(window for first, window in reversed(self.schedule) if first <= epoch)

    @property
    def longest(self) -> int:
        """The largest window of the whole schedule."""
        return max(window for _, window in self.schedule)


Objective = Mapping[str, Needs]


def merge(needs: Sequence[Needs]) -> Needs:
    """Combines one stream's needs: all their variables in order, and each epoch's
    largest window.
    """
    epochs = {first for each in needs for first, _ in each.schedule}
    windows = {epoch: max(each.window_at(epoch) for each in needs) for epoch in epochs}
    return Needs([name for each in needs for name in each.variables], windows)


def pairing_groups(objectives: Iterable[Iterable[str]]) -> list[tuple[str, ...]]:
    """Groups the streams that share an objective, directly or through a chain.

    The result is sorted, since a group's names seed its permutation. Reordering the objectives must
    not change the samples.
    """
    groups: list[set[str]] = []
    for objective in objectives:
        joined = set(objective)
        touching = [group for group in groups if group & joined]
        groups = [*(group for group in groups if not group & joined), joined.union(*touching)]
    return sorted(tuple(sorted(group)) for group in groups)
