"""This module has `Stream`, which says where one stream's data is."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from tenure.job.errors import JobError

FilePath = str | os.PathLike[str]


@attrs.frozen
class Stream:
    """A `Stream` names one xarray dataset with a time axis. Each worker opens it and reads lazily.

    The time dimension is `time`, or else `valid_time` or `Time`. A file may instead hold a single
    moment, as a scalar `valid_time`, `Time` or `time`, in that order. NumPy's and cftime's
    calendars both work, and so do monthly and yearly data. Dates that were stored as floats are
    rounded to the whole hours, minutes or seconds that their precision allows.
    """

    source: Callable[[], Any] | FilePath | Sequence[FilePath]
    """Where the data is. It is one of these:

    - A function that returns an `xarray.Dataset`.
    - The path of a NetCDF file, or of a Zarr store, zipped (`.zip`) or not. `~` is expanded.
    - A glob, a folder of NetCDF files, or a list of paths. The files may divide the data by time,
      by variable or by both, and are put in order by their times. Their grids and units must agree.
    """
    domain: str | None = attrs.field(default=None, kw_only=True)
    """The name of the grid that the stream lies on, as a keyword. By default it is the stream's.

    `run.dataset.domains[name]` has the `streams` on a domain, and their united `sizes`,
    `coordinates`, `timestep` and `variables`, each with `dims`, `shape`, `dtype` and `attrs`. A
    timestep in months is a `numpy.timedelta64`, and a shorter one a `datetime.timedelta`.
    """

    def __attrs_post_init__(self) -> None:
        paths = self.source if isinstance(self.source, list | tuple) else [self.source]
        are_paths = bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)
        if not (are_paths or callable(self.source)):
            raise JobError(
                "a Stream's source is a path, a list of paths, or a function that each worker "
                f"calls to open it, not a {type(self.source).__name__}"
            )
