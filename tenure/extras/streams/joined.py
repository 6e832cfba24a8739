"""One variable of a stream, read lazily from the files that each hold a stretch of its times."""

import bisect
import itertools
from typing import Any

import numpy as np
import xarray

from tenure.job.errors import JobError

ONE_MOMENT = "tenure_one_moment"
"""An attribute of a dataset with a scalar time, whose variables have no dimension for that."""


class Joined:
    def __init__(self, stream: str, variable: str, parts: dict[str, xarray.Dataset]) -> None:
        having = {path: data for path, data in parts.items() if variable in data.variables}
        if not having:
            names = dict.fromkeys(name for data in parts.values() for name in data.data_vars)
            raise JobError(
                f"the stream {stream!r} has no variable {variable!r}, only {list(names)}"
            )
        if any(
            ("time" not in d.variables[variable].dims and ONE_MOMENT not in d.attrs)
            or d.variables[variable].dtype.kind not in "biufc"
            for d in having.values()
        ):
            raise JobError(f"{variable!r} in the stream {stream!r} must be numbers along time")
        filled = {path: data for path, data in having.items() if data.sizes["time"]} or having
        try:
            paths = sorted(filled, key=lambda path: list(filled[path]["time"].values[:1]))
        except TypeError:
            raise JobError(f"the files of the stream {stream!r} have different calendars") from None
        self.first = filled[paths[0]]
        for path in paths[1:]:
            if difference := _difference(variable, self.first, filled[path]):
                raise JobError(
                    f"the stream {stream!r} cannot join {paths[0]} and {path}: {difference}"
                )
        self.times = np.concatenate([filled[path]["time"].values for path in paths])
        self._arrays = [filled[path].variables[variable] for path in paths]
        self._starts = [0, *itertools.accumulate(filled[path].sizes["time"] for path in paths)]
        self.dims = tuple(str(dim) for dim in self._arrays[0].dims if dim != "time")
        self.dtype = np.result_type(*(array.dtype for array in self._arrays)).newbyteorder("=")

    def read(self, start: int, window: int) -> Any:
        pieces, at = [], bisect.bisect_right(self._starts, start) - 1
        while self._starts[at] < start + window:
            within = slice(max(start - self._starts[at], 0), start + window - self._starts[at])
            if "time" in (array := self._arrays[at]).dims:
                pieces.append(array.isel(time=within).transpose("time", *self.dims).values)
            else:
                pieces.append(array.transpose(*self.dims).values[None])
            at += 1
        return np.ascontiguousarray(np.concatenate(pieces, dtype=self.dtype))


def same_values(left: Any, right: Any) -> bool:
    if (
        left.dtype.kind == right.dtype.kind == "f"
    ):  # One file may store in float32 what another does not.
        coarser = min(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
        return np.array_equal(left.astype(coarser), right.astype(coarser), equal_nan=True)
    return np.array_equal(left, right)


def _difference(variable: str, one: xarray.Dataset, other: xarray.Dataset) -> str:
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
