"""This module has `Streams`, with which a job declares its streams. It opens nothing."""

from collections.abc import Mapping, Sequence

from tenure.extras.streams.needs import Needs, Objective, merge, pairing_groups
from tenure.extras.streams.stream import Stream
from tenure.job.errors import JobError
from tenure.job.plugins import Grouped, GroupedFactory


class Streams(GroupedFactory):
    """`Streams` is a job's `data` when that is several xarray datasets, sampled by time.

    Streams that share an objective are drawn at the same times, also through a chain of objectives.
    The others are drawn independently. A stream gives every variable that any objective needs of
    it, in the largest window that any asks for. The loop gets a `StreamBatch`.

        data = tenure.Streams(
            {"fine": tenure.Stream("fine.nc"), "coarse": tenure.Stream("coarse.zarr")},
            objectives=[{"fine": tenure.Needs(["t"]), "coarse": tenure.Needs(["t"], window=2)}],
        )

    Args:
        streams: Each `Stream`, by name.
        objectives: A dict for each objective, of its `Needs` by the name of the stream.

    Raises:
        JobError: An objective names an unknown stream, or no objective uses some stream.
    """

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

    def __call__(self) -> Grouped:
        """Opens the streams, and refuses those that do not fit together."""
        try:
            from tenure.extras.streams.dataset import StreamDataset
        except ModuleNotFoundError as error:
            raise JobError(f"streams need {error.name}: install Tenure's `streams` extra") from None
        return StreamDataset(self.streams, self.needs, self.groups)


def _holds(mapping: object, kind: type) -> bool:
    """Whether this is a mapping, not empty, from strings to instances of `kind`."""
    if not isinstance(mapping, Mapping) or not mapping:
        return False
    return all(isinstance(name, str) and isinstance(v, kind) for name, v in mapping.items())
