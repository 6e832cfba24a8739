"""The interfaces through which `tenure.extras` plugs into the data path, which never imports it."""

import abc
from collections.abc import Callable
from typing import Any


class Augmentation(abc.ABC):
    """Changes each sample in its worker, and may defer part of that to the batch on the device."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def deferred_field(self) -> str | int | None:
        """The field that is changed on the device, or None if the worker does everything."""

    @abc.abstractmethod
    def in_worker(self, sample: Any, seed: int) -> Any:
        """Returns the changed sample; if part is deferred, with a tensor that describes it."""

    @abc.abstractmethod
    def on_device(self, batch: Any, descriptors: Any) -> Any:
        """Returns the batch with the deferred part applied, given its samples' descriptors."""


class Grouped(abc.ABC):
    """A dataset of several groups, each of which it puts in an order of its own.

    `tenure.Streams` builds one. For training, a worker calls `draw` in place of `__getitem__`.
    """

    groups: dict[tuple[str, ...], int]
    """The length of each group, by the names of its members."""

    @abc.abstractmethod
    def draw(self, index: int, epoch: int | None, seed: int | None) -> Any:
        """Returns the training sample at this index of an epoch. With no seed, none is shuffled."""


class GroupedFactory(abc.ABC):
    """A job's `data` that builds a `Grouped` dataset."""

    @abc.abstractmethod
    def __call__(self) -> Grouped: ...


class Stackable(abc.ABC):
    """A sample whose class makes the batch, when the job has no `collate` of its own."""

    @classmethod
    @abc.abstractmethod
    def stack(cls, samples: list[Any], collate: Callable[[Any], Any]) -> Any: ...
