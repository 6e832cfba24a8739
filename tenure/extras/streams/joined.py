"""This module reads one variable of a stream whose times may be spread over many files."""

import bisect
import itertools
from typing import Any

import numpy as np
import xarray

from tenure.job.errors import JobError

ONE_MOMENT = "tenure_one_moment"
"""This attribute marks a file that holds one moment, so that its variables lack a time axis."""


class JoinedVariable:
    """A `JoinedVariable` is one variable along all of a stream's times, read only on demand.

    It takes the stream's open files by path, puts those that have the variable in the order of
    their times, and checks that their grids and units agree. `first` is the earliest of them.
    """

    def __init__(self, stream: str, variable: str, files: dict[str, xarray.Dataset]) -> None:
        with_variable = {path: data for path, data in files.items() if variable in data.variables}
        if not with_variable:
            names = dict.fromkeys(name for data in files.values() for name in data.data_vars)
            raise JobError(
                f"the stream {stream!r} has no variable {variable!r}, only {list(names)}"
            )
        for data in with_variable.values():
            array = data.variables[variable]
            is_along_time = "time" in array.dims or ONE_MOMENT in data.attrs
            if not is_along_time or array.dtype.kind not in "biufc":
                raise JobError(f"{variable!r} in the stream {stream!r} must be numbers along time")
        # A file with no times is left out, unless they are all like that.
        filled = {
            path: data for path, data in with_variable.items() if data.sizes["time"]
        } or with_variable
        try:
            paths = sorted(filled, key=lambda path: list(filled[path]["time"].values[:1]))
        except TypeError:
            raise JobError(f"the files of the stream {stream!r} have different calendars") from None
        self.first = filled[paths[0]]
        for path in paths[1:]:
            if difference := _file_difference(variable, self.first, filled[path]):
                raise JobError(
                    f"the stream {stream!r} cannot join {paths[0]} and {path}: {difference}"
                )
        self.times = np.concatenate([filled[path]["time"].values for path in paths])
        self._arrays = [filled[path].variables[variable] for path in paths]
        self._starts = [0, *itertools.accumulate(filled[path].sizes["time"] for path in paths)]
        self.dims = tuple(str(dim) for dim in self._arrays[0].dims if dim != "time")
        self.dtype = np.result_type(*(array.dtype for array in self._arrays)).newbyteorder("=")

    def read(self, start: int, window: int) -> Any:
        """Returns `window` time steps from index `start` on, with time as the first axis."""
        pieces = []
        at = bisect.bisect_right(self._starts, start) - 1
        while self._starts[at] < start + window:
            within = slice(max(start - self._starts[at], 0), start + window - self._starts[at])
            array = self._arrays[at]
            if "time" in array.dims:
                pieces.append(array.isel(time=within).transpose("time", *self.dims).values)
            else:
                pieces.append(array.transpose(*self.dims).values[None])
            at += 1
        return np.ascontiguousarray(np.concatenate(pieces, dtype=self.dtype))


def same_values(left: Any, right: Any) -> bool:
    """Compares two coordinates. Floats are compared in the coarser of their two precisions."""
    if left.dtype.kind == right.dtype.kind == "f":
        coarser = min(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
        return np.array_equal(left.astype(coarser), right.astype(coarser), equal_nan=True)
    return np.array_equal(left, right)


def _file_difference(variable: str, one: xarray.Dataset, other: xarray.Dataset) -> str:
    """Says why a variable cannot be joined across two files, or returns "" if it can."""
    arrays = one.variables[variable], other.variables[variable]
    sizes = [{dim: n for dim, n in array.sizes.items() if dim != "time"} for array in arrays]
    if sizes[0] != sizes[1]:
        return f"the sizes of {variable!r} differ: {sizes[0]} and {sizes[1]}"
    for dim in sizes[0]:
        if (
            dim in one.coords
            and dim in other.coords
            and not same_values(one[dim].values, other[dim].values)
        ):
            return f"their coordinates {dim!r} differ"
    units = [array.attrs.get("units") for array in arrays]
    if None not in units and units[0] != units[1]:
        return f"the units of {variable!r} differ: {units[0]} and {units[1]}"
    return ""
