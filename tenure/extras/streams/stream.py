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
    moment, as a scalar of one of those names.

    Args:
        source: A function that returns an `xarray.Dataset`; or the path of a NetCDF file or of a
            Zarr store, zipped or not; or a glob, a folder of NetCDF files, or a list of paths.
            Several files may divide the data by time, by variable or by both.
        domain: The name of the grid that the stream lies on, in `run.dataset.domains`. It defaults
            to the stream's own name. Streams of one domain must agree in grid and timestep.
    """

    source: Callable[[], Any] | FilePath | Sequence[FilePath]
    domain: str | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        paths = self.source if isinstance(self.source, list | tuple) else [self.source]
        are_paths = bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)
        if not (are_paths or callable(self.source)):
            raise JobError(
                "a Stream's source is a path, a list of paths, or a function that each worker "
                f"calls to open it, not a {type(self.source).__name__}"
            )
