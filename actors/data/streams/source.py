"""One open stream, read lazily, and the domains that streams lie on."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import xarray

from ...job import JobError
from .declaration import Stream
from .needs import Needs
from .times import TimeAxis, Timestep, describe_step, same_step


@attrs.frozen
class Variable:
    dims: tuple[str, ...]
    """Without time."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: dict[str, Any]


@attrs.frozen(eq=False)
class Domain:
    """A grid, and what the streams on it hold: enough to build a model from."""

    streams: tuple[str, ...]
    sizes: dict[str, int]
    coordinates: dict[str, Any]
    timestep: Timestep
    variables: dict[str, Variable]


class OpenStream:
    def __init__(self, name: str, stream: Stream, needs: Needs) -> None:
        self.name, self.needs = name, needs
        self.domain = stream.domain or name
        data = _open(name, stream)
        if "time" not in data.dims or "time" not in data.coords:
            raise JobError(f"the stream {name!r} needs a `time` dimension with its coordinate")
        self._arrays = {variable: self._array(data, variable) for variable in needs.variables}
        self.time = TimeAxis(name, data["time"].values)
        self.length = len(self.time.moments) - needs.longest + 1
        if self.length < 1:
            raise JobError(
                f"a window of {needs.longest} is longer than the stream {name!r}, which has "
                f"{len(self.time.moments)} times"
            )
        if (gap := self.time.first_gap) is not None and needs.longest > 1:
            raise JobError(
                f"the stream {name!r} has no one timestep, so its windows would differ in span: "
                f"index {gap} is {self.time.moments[gap]}, after {self.time.moments[gap - 1]}"
            )
        self.variables = {key: _describe(array) for key, array in self._arrays.items()}
        self.sizes = {
            dim: size
            for v in self.variables.values()
            for dim, size in zip(v.dims, v.shape, strict=True)
        }
        self.coordinates = {
            str(key): coordinate.values
            for key, coordinate in data.coords.items()
            if coordinate.dims and set(coordinate.dims) <= self.sizes.keys()
        }

    def read(self, start: int, window: int) -> dict[str, Any]:
        arrays = (a.isel(time=slice(start, start + window)) for a in self._arrays.values())
        values = (array.transpose("time", ...).values for array in arrays)
        native = (np.array(v, v.dtype.newbyteorder("="), order="C") for v in values)
        return dict(zip(self._arrays, native, strict=True))

    def _array(self, data: xarray.Dataset, variable: str) -> xarray.Variable:
        if variable not in data.variables:
            raise JobError(
                f"the stream {self.name!r} has no variable {variable!r}, "
                f"only {list(data.data_vars)}"
            )
        array = data.variables[variable]
        if "time" not in array.dims or array.dtype.kind not in "biufc":
            raise JobError(f"{variable!r} in the stream {self.name!r} must be numbers along time")
        return array


def _describe(array: xarray.Variable) -> Variable:
    sizes = {str(dim): size for dim, size in array.sizes.items() if dim != "time"}
    dtype = array.dtype.newbyteorder("=")
    return Variable(tuple(sizes), tuple(sizes.values()), dtype, dict(array.attrs))


def _open(name: str, stream: Stream) -> xarray.Dataset:
    source = stream.source
    if callable(source):
        data = source()
        if not isinstance(data, xarray.Dataset):
            raise JobError(f"the stream {name!r} is a {type(data).__name__}, not an xarray.Dataset")
        return data
    zarr = os.path.isdir(source) or os.fspath(source).rstrip("/").endswith(".zarr")
    try:
        return xarray.open_dataset(source, engine="zarr" if zarr else None, cache=False)
    except (OSError, ValueError) as error:
        raise JobError(f"cannot open the stream {name!r} from {source}: {error}") from None


def check_paired(streams: Sequence[OpenStream]) -> None:
    first, length = streams[0], min(stream.length for stream in streams)
    for other in streams[1:]:
        pair = f"the streams {first.name!r} and {other.name!r} share an objective, but"
        if difference := _step_difference(first, other):
            raise JobError(f"{pair} {difference}")
        for at in range(length):
            if first.time.label(at) != other.time.label(at):
                raise JobError(
                    f"{pair} their start times differ at index {at}: {first.time.moments[at]} "
                    f"and {other.time.moments[at]}"
                )


def unite(name: str, streams: Sequence[OpenStream]) -> Domain:
    # Every pair, since a stream that lacks a coordinate agrees with two that disagree.
    for left, right in itertools.combinations(streams, 2):
        if difference := _step_difference(left, right) or _grid_difference(left, right):
            raise JobError(
                f"the streams {left.name!r} and {right.name!r} share the domain {name!r}, "
                f"but {difference}"
            )

    def united(part: str) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for stream in streams:
            for key, value in getattr(stream, part).items():
                first = merged.setdefault(key, value)
                if isinstance(first, Variable):
                    merged[key] = attrs.evolve(first, attrs=value.attrs | first.attrs)
        return merged

    steps = (stream.time.step for stream in streams if stream.time.step is not None)
    names = tuple(stream.name for stream in streams)
    return Domain(
        names, united("sizes"), united("coordinates"), next(steps, None), united("variables")
    )


def _step_difference(left: OpenStream, right: OpenStream) -> str:
    steps = left.time.step, right.time.step
    if min(len(left.time.moments), len(right.time.moments)) < 2 or same_step(*steps):
        return ""
    return "their timesteps differ: {} and {}".format(*map(describe_step, steps))


def _grid_difference(left: OpenStream, right: OpenStream) -> str:
    for dim in sorted(left.sizes.keys() & right.sizes.keys()):
        if left.sizes[dim] != right.sizes[dim]:
            return f"the sizes of {dim!r} differ: {left.sizes[dim]} and {right.sizes[dim]}"
    for key in sorted(left.coordinates.keys() & right.coordinates.keys()):
        if not _same_values(left.coordinates[key], right.coordinates[key]):
            return f"their coordinates {key!r} differ"
    for key in sorted(left.variables.keys() & right.variables.keys()):
        one, other = left.variables[key], right.variables[key]
        units = one.attrs.get("units"), other.attrs.get("units")
        if one.dims != other.dims:
            return f"the dimensions of {key!r} differ: {one.dims} and {other.dims}"
        if None not in units and units[0] != units[1]:
            return f"the units of {key!r} differ: {units[0]} and {units[1]}"
    return ""


def _same_values(left: Any, right: Any) -> bool:
    if (
        left.dtype.kind == right.dtype.kind == "f"
    ):  # One file may store in float32 what another does not.
        coarser = min(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
        return np.array_equal(left.astype(coarser), right.astype(coarser), equal_nan=True)
    return np.array_equal(left, right)
