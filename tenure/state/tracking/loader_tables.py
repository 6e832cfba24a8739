"""This module watches a dataset's *tables*, which are long lists or dicts of plain rows.

A loader's data is tracked anew for each epoch, in the consumer and in each worker. Giving every row
a node would take seconds each time. Pickling the whole table takes a small part of that, and shows
any change just as well.
"""

import dataclasses
import io
import itertools
import pathlib
import pickle
import types
from typing import Any

import numpy as np

from tenure.job.interruptions import raise_if_interruption
from tenure.state.tracking.saver import Fields, Saver
from tenure.state.tracking.savers.choice import saver_of
from tenure.state.tracking.values import COMMON_ATOMS

ROWS = "\0rows"
_LEAST_ROWS = 256
_MOST_BYTES = 1 << 27
_PLAIN = np.generic, np.ndarray, np.dtype, pathlib.PurePath, tuple, dict
_NAMED = type, types.FunctionType, types.BuiltinFunctionType


class _BoundedFile(io.BytesIO):
    """Refuses a pickle that would be too large to keep beside its table."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise pickle.PicklingError("the table is too large")
        return super().write(data)


class _RowPickler(pickle.Pickler):
    """Refuses all but plain values, since a pickle of another object may leave out its state."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _PLAIN + _NAMED) or dataclasses.is_dataclass(value):
            return NotImplemented
        raise pickle.PicklingError("a row is not plain")


def _plain_pickle(table: Any) -> bytes:
    """Returns a table's pickle, or nothing if some row is not plain."""
    file = _BoundedFile()
    try:
        _RowPickler(file, 4).dump(table)
    except Exception as error:
        raise_if_interruption(error)
        return b""
    return file.getvalue()


class TableSaver(Saver):
    """Saves a table as one field, which is its pickle."""

    def __init__(self) -> None:
        self.has_failed = False
        """Whether a table has been given a row that is not plain, and so could not be read."""
        self._unread: dict[int, bytes] = {}

    def choose(self, value: Any) -> Saver | None:
        """Returns this saver for a table, and the usual one for anything else."""
        if type(value) in (list, dict) and len(value) >= _LEAST_ROWS:
            rows = itertools.islice(value.values() if type(value) is dict else value, _LEAST_ROWS)
            # The usual saver is quicker with numbers and strings.
            if not COMMON_ATOMS.issuperset(map(type, rows)) and (pickled := _plain_pickle(value)):
                self._unread[id(value)] = pickled
                return self
        return saver_of(value)

    def read(self, value: Any) -> Fields:
        pickled = self._unread.pop(id(value), None) or _plain_pickle(value)
        self.has_failed |= not pickled
        return {ROWS: pickled}

    def write(self, value: Any, fields: Fields) -> None:
        value.clear()
        (value.update if type(value) is dict else value.extend)(pickle.loads(fields[ROWS]))
