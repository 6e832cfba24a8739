"""Which checkpoints stay, and why. Every deletion, on a disk or on a mirror, is decided here.

Invariants:
- What `keep_every` has kept, it has kept for good. A later policy only applies to later steps.
- So has `keep_best`, once its rule is changed, since nothing can be compared with those any more.
- The checkpoint that leads to a rewind's step stays until the rewind has arrived.
- Only a checkpoint that the run has written itself, and has a record of, is ever removed.
"""

from collections.abc import Iterable

import attrs

from tenure.job.declaration import Policy


@attrs.frozen(kw_only=True)
class Retention:
    """The rules in force, and what it takes to apply them. `retention.json` holds it."""

    keep_last: int = Policy().keep_last
    keep_every: int | None = None
    keep_best: tuple[str, str, int] | None = None
    last_finite: int | None = None
    """The step of the newest checkpoint whose weights are finite."""
    logged: dict[int, dict[str, float]] = attrs.Factory(dict)
    """What each checkpoint's own step has logged."""
    promised: tuple[int, ...] = ()
    """The steps that earlier rules have kept, and those of checkpoints that somebody put there."""
    since: int = 0
    """There is no record of why the checkpoints before this step were kept."""

    def reasons(self, steps: Iterable[int], rewind_to: int | None = None) -> dict[int, list[str]]:
        """Why each of the checkpoints in one place stays, newest first."""
        newest_first = sorted(set(steps), reverse=True)
        base = [step for step in newest_first if rewind_to is not None and step <= rewind_to][:1]
        kept_as = {
            "last": set(newest_first[: self.keep_last]),
            "every": {n for n in newest_first if self.keep_every and n % self.keep_every == 0},
            "best": set(self._best({step: self.logged.get(step, {}) for step in newest_first})),
            "finite": {step for step in newest_first[1:] if step == self.last_finite},
            "promised": {*self.promised, *(step for step in newest_first if step < self.since)},
            "needed": set(base),
        }
        return {
            step: [why for why, kept in kept_as.items() if step in kept] for step in newest_first
        }

    def removable(self, steps: Iterable[int], rewind_to: int | None = None) -> list[int]:
        """Those of the checkpoints in one place that may be deleted."""
        return [step for step, reasons in self.reasons(steps, rewind_to).items() if not reasons]

    def is_best(self, step: int, logged: dict[str, float]) -> bool:
        return step in self._best(self.logged | {step: logged})

    def following(self, policy: Policy) -> "Retention":
        """Under the policy of a start or of a replacement."""
        ended = {"every"} if policy.keep_every != self.keep_every else set()
        ended |= {"best"} if policy.keep_best != self.keep_best else set()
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
        """The run has written this step, beside the checkpoints that were on its disk."""
        known = self.logged | {step: logged or self.logged.get(step, {})}
        promised = tuple(sorted((set(on_disk) - known.keys()).union(self.promised)))
        return attrs.evolve(self, logged=dict(sorted(known.items())), promised=promised)

    def after_pruning(self, on_disk: Iterable[int]) -> "Retention":
        """Forgets what is gone, so that no later rule takes it for the best.

        A mirror may have those that this disk lacks, so they count as long as they have a reason.
        """
        gone = set(self.removable(self.logged)).difference(on_disk)
        return attrs.evolve(
            self, logged={at: each for at, each in self.logged.items() if at not in gone}
        )

    def back_to(self, step: int) -> "Retention":
        """A rewind has set the later checkpoints aside."""
        return attrs.evolve(
            self,
            logged={at: each for at, each in self.logged.items() if at <= step},
            promised=tuple(at for at in self.promised if at <= step),
            since=min(self.since, step + 1),
        )

    def _best(self, logged: dict[int, dict[str, float]]) -> list[int]:
        """Of equals, the earlier ones."""
        if self.keep_best is None:
            return []
        name, way, count = self.keep_best
        sign = -1 if way == "max" else 1
        scores = sorted((sign * each[name], step) for step, each in logged.items() if name in each)
        return [step for _, step in scores[:count]]
