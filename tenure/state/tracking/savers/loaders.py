"""This module has the savers of a `DataLoader`'s iterators that have worker processes.

An iterator without workers needs none, as it is a plain object that holds its sampler's iterator.
"""

from typing import Any

from tenure.job import wording
from tenure.state.tracking.saver import Fields, Recipe, Saver, Unsaveable


class LoaderIteratorSaver(Saver):
    """Saves a `loader_workers.ResumableIterator`, which knows its own position."""

    def read(self, value: Any) -> Fields:
        return {**value.settings, "position": value.position()}

    def write(self, value: Any, fields: Fields) -> None:
        value.settings = {name: each for name, each in fields.items() if name != "position"}
        value.move_to(fields["position"])

    def on_restored(self, value: Any) -> None:
        value.watch_data()

    def recipe(self, value: Any) -> Recipe:
        return blank_iterator, (type(value),)


def blank_iterator(kind: Any) -> Any:
    return kind.__new__(kind)


class OtherLoaderIteratorSaver(Saver):
    """Refuses an iterator whose workers do not report their state, once the loop reads from it."""

    is_writable = False

    def read(self, value: Any) -> Fields:
        return {"batches": value._num_yielded}

    def recipe(self, value: Any) -> Recipe:
        raise Unsaveable(
            "is a loader's iterator whose workers Tenure did not start",
            wording.pick(
                job="use torch's own DataLoader, whose place Tenure saves, and make its iterator "
                "within `train`; or give the loader num_workers=0",
                script="use torch's own DataLoader, whose place Tenure saves, or give the loader "
                "num_workers=0",
            ),
        )


SAVERS: dict[str, Saver] = {
    "tenure.state.tracking.loader_workers.ResumableIterator": LoaderIteratorSaver(),
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter": OtherLoaderIteratorSaver(),
    "torchdata.stateful_dataloader.stateful_dataloader._StatefulMultiProcessingDataLoaderIter": (
        OtherLoaderIteratorSaver()
    ),
}
