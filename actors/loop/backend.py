"""What the training loop needs of the process that it runs in: a consumer, or `--inline`."""

import abc
from collections import defaultdict
from collections.abc import Generator
from typing import Any

from ..coordinator.protocol import Sums
from ..data.seeds import derive, seed_generators
from ..job import Job
from ..runtime.descriptors import Descriptor
from ..runtime.vitals import Vitals
from ..slots.handle import Unit
from ..slots.ring import Ring
from ..state.kept import Kept
from ..template.protocol import Warned
from .batches import Staged, Stager
from .group import Group
from .losses import Losses
from .protocol import Assignment, Entered, RowKey
from .work import Work


class Leave(BaseException):
    """Unwinds `train` when the consumer is to exit without the run being complete."""


class Backend(abc.ABC):
    def __init__(
        self,
        job: Job,
        assignment: Assignment,
        group: Group,
        ring: Ring,
        vitals: Vitals,
        snapshot: Descriptor | None,
        losses: Descriptor,
    ) -> None:
        self.job = job
        self.assignment = assignment
        self.group = group
        self.vitals = vitals
        self.position = assignment.position
        self.seconds: dict[str, float] = defaultdict(float)
        self.rows: dict[RowKey, bytes] = {}
        self._warned: set[str] = set()
        self.kept = Kept(assignment.generation, group.device, snapshot, self.warn)
        self.losses = Losses(losses, assignment, group.rank, self.warn)
        self.stager = Stager(job, ring, group.device, vitals, self.seconds)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.report(Warned(text))

    def seed(self, *purpose: int | str) -> None:
        seed_generators(derive(self.job.seed, *purpose), self.stager.generator)

    def batch(self, source: str, staged: Staged, *purpose: int | str) -> Any:
        """The batch, with the generators seeded for the user's work on it."""
        spec = self.job._spec_of(source)
        seed = self.collate_seed(*purpose) if spec.collate or spec.prepare else 0
        batch = self.stager.deliver(source, staged, seed)
        self.seed(*purpose)
        return batch

    def collate_seed(self, *purpose: int | str) -> int:
        return derive(self.job.seed, "collate", *purpose)

    @abc.abstractmethod
    def enter(self, entered: Entered) -> None:
        """The kept objects are restored, and the loop begins."""

    @abc.abstractmethod
    def await_step(self, step: int) -> Work:
        """Returns when the step may begin, with the whole step's shape; or raises `Leave`."""

    @abc.abstractmethod
    def microbatch(self, unit: Unit, number: int) -> Staged:
        """For the pass of this number through the step."""

    @abc.abstractmethod
    def groups(self, source: str, groups: dict[RowKey, range]) -> Generator[Staged, None, None]:
        """Yields these evaluation groups in order. May raise `Leave` between them."""

    @abc.abstractmethod
    def finish(self, step: int, evaluation: bool, logged: Sums, stop: bool, left: bool) -> None:
        """Completes a step or an evaluation, and moves `position`. May raise `Leave`."""

    @abc.abstractmethod
    def report(self, message: object) -> None:
        """Tells the supervisor."""

    def return_abandoned(self) -> None:  # noqa: B027
        """Gives back the slots of the groups that a failed `map` had asked for."""

    def idle(self, seconds: float) -> None:  # noqa: B027
        """Waits up to this long within an evaluation. May raise `Leave`."""

    def before_update(self) -> None:  # noqa: B027
        """An optimizer is about to step."""
