"""What a job declares about its streams. Nothing is opened here."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from ...job import JobError
from .needs import Needs, Objective, merge, pairing_groups

if TYPE_CHECKING:
    from .dataset import StreamDataset

Path = str | os.PathLike[str]


@attrs.frozen
class Stream:
    """A callable that returns an `xarray.Dataset`; or NetCDF files or a Zarr store, by path.

    A path may be a glob or a folder of NetCDF files, and there may be a list of them.
    """

    source: Callable[[], Any] | Path | Sequence[Path]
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


class Streams:
    """A job's `data`. Streams that share an objective are drawn at the same times."""

    def __init__(self, streams: Mapping[str, Stream], objectives: Sequence[Objective]) -> None:
        if not _holds(streams, Stream):
            raise JobError("Streams takes a dict of at least one tenure.Stream, by name")
        if isinstance(objectives, Mapping) or not all(_holds(each, Needs) for each in objectives):
            raise JobError("objectives is a list of dicts, each of a tenure.Needs by stream name")
        for number, objective in enumerate(objectives):
            if unknown := [name for name in objective if name not in streams]:
                raise JobError(
                    f"objective {number} names the unknown stream {unknown[0]!r}; "
                    f"the streams are {list(streams)}"
                )
        self.streams = dict(streams)
        self.needs: dict[str, Needs] = {}
        for name in streams:
            asked = [objective[name] for objective in objectives if name in objective]
            if not asked:
                raise JobError(f"no objective uses the stream {name!r}")
            self.needs[name] = merge(asked)
        self.groups = pairing_groups(objectives)

    def __call__(self) -> "StreamDataset":
        """Opens the streams, and refuses those that do not fit together."""
        try:
            from .dataset import StreamDataset
        except ModuleNotFoundError as error:
            raise JobError(f"streams need {error.name}: install Tenure's `streams` extra") from None
        return StreamDataset(self)


def _holds(mapping: object, kind: type) -> bool:
    if not isinstance(mapping, Mapping) or not mapping:
        return False
    return all(isinstance(name, str) and isinstance(v, kind) for name, v in mapping.items())
