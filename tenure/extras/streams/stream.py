"""Where one stream's data is."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from tenure.job.errors import JobError

FilePath = str | os.PathLike[str]


@attrs.frozen
class Stream:
    """A callable that returns an `xarray.Dataset`; or NetCDF files or a Zarr store, by path.

    A path may be a glob or a folder of NetCDF files, and there may be a list of them.
    """

    source: Callable[[], Any] | FilePath | Sequence[FilePath]
    domain: str | None = attrs.field(default=None, kw_only=True)
    """The grid that it lies on; by default one of its own name."""

    def __attrs_post_init__(self) -> None:
        paths = self.source if isinstance(self.source, list | tuple) else [self.source]
        if not (
            callable(self.source)
            or (paths and all(isinstance(p, str | os.PathLike) for p in paths))
        ):
            raise JobError(
                "a Stream's source is a path, a list of paths, or a function that each worker "
                f"calls to open it, not a {type(self.source).__name__}"
            )
