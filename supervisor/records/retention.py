"""Which checkpoints stay, and why. `retention.json` has what it takes to tell."""

from collections.abc import Iterable

import attrs
import cattrs

from ...actors.job import Policy
from .folder import RunFolder, read_json, write_json


@attrs.define
class Retention:
    keep_last: int = Policy().keep_last
    keep_every: int | None = None
    keep_best: tuple[str, str, int] | None = None
    last_finite: int | None = None
    """The step of the newest checkpoint whose weights are finite."""
    logged: dict[int, dict[str, float]] = attrs.Factory(dict)
    """What each checkpoint's own step has logged."""

    @classmethod
    def read(cls, folder: RunFolder) -> "Retention":
        return cattrs.structure(read_json(folder.retention) or {}, cls)

    def write(self, folder: RunFolder) -> None:
        write_json(folder.retention, cattrs.unstructure(self))

    def follow(self, policy: Policy) -> None:
        self.keep_last, self.keep_every = policy.keep_last, policy.keep_every
        self.keep_best = policy.keep_best

    def reasons(self, steps: Iterable[int]) -> dict[int, list[str]]:
        """For each of these checkpoints, newest first. One that has none may go."""
        found: dict[int, list[str]] = {step: [] for step in sorted(set(steps), reverse=True)}
        best = self._best({step: self.logged.get(step, {}) for step in found})
        for at, (step, reasons) in enumerate(found.items()):
            reasons += ["last"] * (at < self.keep_last)
            reasons += ["every"] * bool(self.keep_every and step % self.keep_every == 0)
            reasons += ["best"] * (step in best)
            reasons += ["finite"] * (step == self.last_finite and at > 0)
        return found

    def is_best(self, step: int, logged: dict[str, float]) -> bool:
        return step in self._best(self.logged | {step: logged})

    def add(self, step: int, logged: dict[str, float]) -> None:
        self.logged = {at: each for at, each in self.logged.items() if at < step} | {step: logged}
        self.logged = {at: self.logged[at] for at, why in self.reasons(self.logged).items() if why}

    def _best(self, logged: dict[int, dict[str, float]]) -> list[int]:
        """Of equals, the earlier ones."""
        if self.keep_best is None:
            return []
        name, way, count = self.keep_best
        sign = -1 if way == "max" else 1
        scores = sorted((sign * each[name], step) for step, each in logged.items() if name in each)
        return [step for _, step in scores[:count]]
