"""This module decides which checkpoints stay and why, both on a disk and on a mirror.

Invariants:
- What `keep_every` has kept stays for good. A later policy applies only to later steps.
- What `keep_best` has kept stays for good once that rule is changed, since nothing can be compared
  with those checkpoints any more.
- The checkpoint that leads to a rewind's step stays until the rewind has arrived there.
- Only a checkpoint that the run has written itself, and has a record of, is ever removed.
"""

from collections.abc import Iterable

import attrs

from tenure.job.declaration import Policy


@attrs.frozen(kw_only=True)
class Retention:
    """The rules in force, and the records needed to apply them. `retention.json` stores it."""

    keep_last: int = Policy().keep_last
    keep_every: int | None = None
    keep_best: tuple[str, str, int] | None = None
    last_finite: int | None = None
    """The step of the newest checkpoint whose weights are finite."""
    logged: dict[int, dict[str, float]] = attrs.Factory(dict)
    """The numbers that were logged at each checkpoint's step, for every one that the run wrote."""
    promised: tuple[int, ...] = ()
    """The steps that stay for good: an earlier rule kept them, or somebody else put them there."""
    since: int = 0
    """All checkpoints before this step stay, as there is no record of why they were kept."""

    def reasons(self, steps: Iterable[int], rewind_to: int | None = None) -> dict[int, list[str]]:
        """Lists why each checkpoint of one disk or mirror stays, by step and newest first.

        `rewind_to` is the step that a rewind is on its way to, if any.
        """
        newest_first = sorted(set(steps), reverse=True)
        before_rewind = [n for n in newest_first if rewind_to is not None and n <= rewind_to]
        kept_as = {
            "last": set(newest_first[: self.keep_last]),
            "every": {n for n in newest_first if self.keep_every and n % self.keep_every == 0},
            "best": set(self._best({step: self.logged.get(step, {}) for step in newest_first})),
            "finite": {step for step in newest_first[1:] if step == self.last_finite},
            "promised": {*self.promised, *(step for step in newest_first if step < self.since)},
            "needed": set(before_rewind[:1]),
        }
        return {
            step: [why for why, kept in kept_as.items() if step in kept] for step in newest_first
        }

    def removable(self, steps: Iterable[int], rewind_to: int | None = None) -> list[int]:
        """Returns the steps of one disk or mirror that have no reason to stay."""
        return [step for step, reasons in self.reasons(steps, rewind_to).items() if not reasons]

    def is_best(self, step: int, logged: dict[str, float]) -> bool:
        """Says whether `keep_best` would keep a checkpoint of a step that logged these numbers."""
        return step in self._best(self.logged | {step: logged})

    def following(self, policy: Policy) -> "Retention":
        """Returns the retention under a new policy, with what its ended rules kept promised."""
        ended = set()
        if policy.keep_every != self.keep_every:
            ended.add("every")
        if policy.keep_best != self.keep_best:
            ended.add("best")
        kept = {step for step, why in self.reasons(self.logged).items() if ended.intersection(why)}
        return attrs.evolve(
            self,
            keep_last=policy.keep_last,
            keep_every=policy.keep_every,
            keep_best=policy.keep_best,
            promised=tuple(sorted(kept.union(self.promised))),
        )

    def after_saving(
        self, step: int, logged: dict[str, float], on_disk: Iterable[int]
    ) -> "Retention":
        """Records a new checkpoint. Any other on the disk that has no record becomes promised."""
        known = self.logged | {step: logged or self.logged.get(step, {})}
        promised = tuple(sorted((set(on_disk) - known.keys()).union(self.promised)))
        return attrs.evolve(self, logged=dict(sorted(known.items())), promised=promised)

    def after_pruning(self, on_disk: Iterable[int]) -> "Retention":
        """Forgets the checkpoints that are gone, so that no later rule takes one for the best.

        A mirror may have some that this disk lacks, so those count as long as they have a reason to
        stay.
        """
        present = set(on_disk)  # One that somebody has copied in counts among the last, too.
        gone = set(self.removable(present.union(self.logged))) - present
        return attrs.evolve(
            self, logged={at: each for at, each in self.logged.items() if at not in gone}
        )

    def back_to(self, step: int) -> "Retention":
        """Forgets the checkpoints after this step, which a rewind has set aside."""
        return attrs.evolve(
            self,
            logged={at: each for at, each in self.logged.items() if at <= step},
            promised=tuple(at for at in self.promised if at <= step),
            since=min(self.since, step + 1),
        )

    def _best(self, logged: dict[int, dict[str, float]]) -> list[int]:
        """Returns the steps that `keep_best` keeps. Of equal ones it takes the earlier."""
        if self.keep_best is None:
            return []
        name, way, count = self.keep_best
        sign = -1 if way == "max" else 1
        scores = sorted((sign * each[name], step) for step, each in logged.items() if name in each)
        return [step for _, step in scores[:count]]
