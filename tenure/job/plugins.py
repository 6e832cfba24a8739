"""What the data path asks of an augmentation and of named streams, which it does not import."""

import abc
from collections.abc import Callable
from typing import Any


class Augmentation(abc.ABC):
    """Changes each sample in its worker, and may defer part of that to the batch on the device."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def deferred_field(self) -> str | int | None:
        """The field that is changed on the device, if any is."""

    @abc.abstractmethod
    def in_worker(self, sample: Any, seed: int) -> Any:
        """The sample; or, if part is deferred, the sample and a tensor that describes that part."""

    @abc.abstractmethod
    def on_device(self, batch: Any, descriptors: Any) -> Any: ...


class Grouped(abc.ABC):
    """A dataset of several groups, each of which it puts in an order of its own."""

    groups: dict[tuple[str, ...], int]
    """Each group's length."""

    @abc.abstractmethod
    def draw(self, index: int, epoch: int | None, seed: int | None) -> Any:
        """The training sample at this place in the epoch. With no seed, nothing is shuffled."""


class GroupedFactory(abc.ABC):
    """A job's `data` that builds a `Grouped` dataset."""

    @abc.abstractmethod
    def __call__(self) -> Grouped: ...


class Stackable(abc.ABC):
    """A sample that knows how to make a batch of its kind."""

    @classmethod
    @abc.abstractmethod
    def stack(cls, samples: list[Any], collate: Callable[[Any], Any]) -> Any: ...
