"""This module has an opened stream, and checks that streams fit together.

Streams must fit in two ways. Those of one pairing group are read at the same index, so their times
must agree. Those of one domain are described as one grid, so their grids must agree.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from tenure.extras.streams.joined import JoinedVariable, same_values
from tenure.extras.streams.needs import Needs
from tenure.extras.streams.opening import open_files
from tenure.extras.streams.stream import Stream
from tenure.extras.streams.times import TimeAxis, Timestep, describe_step, same_step
from tenure.job.errors import JobError


@attrs.frozen
class Variable:
    """A `Variable` describes one time step of a variable, so it has no time dimension."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: dict[str, Any]


@attrs.frozen(eq=False)
class Domain:
    """A `Domain` is a grid and what its streams hold, which is enough to build a model from."""

    streams: tuple[str, ...]
    sizes: dict[str, int]
    coordinates: dict[str, Any]
    timestep: Timestep
    variables: dict[str, Variable]


class OpenStream:
    """An `OpenStream` reads windows of the variables that a job needs from one stream.

    Its `length` counts the start times that leave space for the longest window of the whole
    schedule. So the length stays the same when the window grows in a later epoch.
    """

    def __init__(self, name: str, stream: Stream, needs: Needs) -> None:
        self.name, self.needs = name, needs
        self.domain = stream.domain or name
        files = open_files(name, stream)
        self._arrays = {
            variable: JoinedVariable(name, variable, files) for variable in needs.variables
        }
        (first, array), *others = self._arrays.items()
        self.time = TimeAxis(name, array.times)
        for variable, other in others:
            if not np.array_equal(other.times, array.times):
                raise JobError(
                    f"the files of the stream {name!r} have {first!r} and {variable!r} at "
                    f"different times ({len(array.times)} and {len(other.times)} of them)"
                )
        self.length = len(self.time.moments) - needs.longest + 1
        if self.length < 1:
            raise JobError(
                f"a window of {needs.longest} is longer than the stream {name!r}, which has "
                f"{len(self.time.moments)} times; shorten the window in its Needs"
            )
        if (gap := self.time.first_gap) is not None and needs.longest > 1:
            raise JobError(
                f"the stream {name!r} has no one timestep, so its windows would differ in span: "
                f"index {gap} is {self.time.moments[gap]}, after {self.time.moments[gap - 1]}; "
                "fill the gap, or use a window of 1"
            )
        self.variables = {key: _describe(key, array) for key, array in self._arrays.items()}
        self.sizes = {
            dim: size
            for v in self.variables.values()
            for dim, size in zip(v.dims, v.shape, strict=True)
        }
        self.coordinates = {
            str(key): coordinate.values
            for array in self._arrays.values()
            for key, coordinate in array.first.coords.items()
            if coordinate.dims and set(coordinate.dims) <= self.sizes.keys()
        }

    def read(self, start: int, window: int) -> dict[str, Any]:
        """Returns each variable's `window` time steps from index `start` on."""
        return {name: array.read(start, window) for name, array in self._arrays.items()}


def _describe(name: str, joined: JoinedVariable) -> Variable:
    array = joined.first.variables[name]
    shape = tuple(array.sizes[dim] for dim in joined.dims)
    return Variable(joined.dims, shape, joined.dtype, dict(array.attrs))


def check_paired(streams: Sequence[OpenStream]) -> None:
    """Raises `JobError` unless a group's streams have the same timestep and start times."""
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


def merge_domain(name: str, streams: Sequence[OpenStream]) -> Domain:
    """Describes the domain that these streams lie on. Raises `JobError` if they disagree."""
    # Every pair is compared, since a stream that lacks a coordinate agrees with two that differ.
    for left, right in itertools.combinations(streams, 2):
        if difference := _step_difference(left, right) or _grid_difference(left, right):
            raise JobError(
                f"the streams {left.name!r} and {right.name!r} share the domain {name!r}, "
                f"but {difference}; give them different domains"
            )
    sizes: dict[str, int] = {}
    coordinates: dict[str, Any] = {}
    variables: dict[str, Variable] = {}
    for stream in streams:  # Where several streams have an entry, the first one's stands.
        sizes |= stream.sizes
        for key, values in stream.coordinates.items():
            coordinates.setdefault(key, values)
        for key, variable in stream.variables.items():
            first = variables.get(key, variable)
            variables[key] = attrs.evolve(first, attrs=variable.attrs | first.attrs)
    steps = (stream.time.step for stream in streams if stream.time.step is not None)
    return Domain(
        streams=tuple(stream.name for stream in streams),
        sizes=sizes,
        coordinates=coordinates,
        timestep=next(steps, None),
        variables=variables,
    )


def _step_difference(left: OpenStream, right: OpenStream) -> str:
    """Says how two timesteps differ, or returns "". A stream with one time agrees with any."""
    steps = left.time.step, right.time.step
    if min(len(left.time.moments), len(right.time.moments)) < 2 or same_step(*steps):
        return ""
    return "their timesteps differ: {} and {}".format(*map(describe_step, steps))


def _grid_difference(left: OpenStream, right: OpenStream) -> str:
    """Says how two streams differ in what they both have, or returns "" if they do not."""
    for dim in sorted(left.sizes.keys() & right.sizes.keys()):
        if left.sizes[dim] != right.sizes[dim]:
            return f"the sizes of {dim!r} differ: {left.sizes[dim]} and {right.sizes[dim]}"
    for key in sorted(left.coordinates.keys() & right.coordinates.keys()):
        if not same_values(left.coordinates[key], right.coordinates[key]):
            return f"their coordinates {key!r} differ"
    for key in sorted(left.variables.keys() & right.variables.keys()):
        one, other = left.variables[key], right.variables[key]
        units = one.attrs.get("units"), other.attrs.get("units")
        if one.dims != other.dims:
            return f"the dimensions of {key!r} differ: {one.dims} and {other.dims}"
        if None not in units and units[0] != units[1]:
            return f"the units of {key!r} differ: {units[0]} and {units[1]}"
    return ""
