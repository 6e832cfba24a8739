"""Keeps a batch of a Hugging Face dataset in columns, on its way into the slots.

Such a dataset's `__getitems__` reads whole columns and then cuts them into one dict for each row,
which the slots would only put side by side again. Cutting and joining take a third of the time.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import Subset

from tenure.data.wrappers import unsubset


class Rows(Sequence[dict[str, Any]]):
    """The list that `__getitems__` would return. A row is cut out only when it is asked for."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = dict(columns.items())

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, at: Any) -> Any:
        return {name: column[at] for name, column in self.columns.items()}


def load_together(dataset: Any, indices: Sequence[int]) -> Any:
    """Returns what the dataset's `__getitems__` does, or `Rows` that are equal to it."""
    library = sys.modules.get("datasets.arrow_dataset")
    if library is None or type(unsubset(dataset)) is not library.Dataset:
        return dataset.__getitems__(list(indices))
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return Rows(dataset[list(indices)])
