"""This module has `Streams`, with which a job declares its streams. It opens nothing."""

from collections.abc import Mapping, Sequence

from tenure.extras.streams.needs import Needs, Objective, merge, pairing_groups
from tenure.extras.streams.stream import Stream
from tenure.job.errors import JobError
from tenure.job.plugins import Grouped, GroupedFactory


class Streams(GroupedFactory):
    """`Streams` is a job's `data` when that is several xarray datasets, sampled by time.

    It is for gridded data, such as one state at three resolutions, and needs the `streams` extra.
    An `IterableDataset` needs none of this. The loop gets a `StreamBatch`.

    ```python
    data = tenure.Streams(
        {
            "fine": tenure.Stream(open_fine),
            "coarse": tenure.Stream("coarse.zarr"),
            "other": tenure.Stream("other.nc", domain="fine"),
        },
        objectives=[
            {"fine": tenure.Needs(["t"]), "coarse": tenure.Needs(["t"])},
            {"other": tenure.Needs(["t", "u"], window={0: 2, 5: 4})},
        ],
    )
    ```

    - Streams that share an objective, directly or through a chain, form a group and are drawn at
      the same times. A sample has one item from every group.
    - A stream gives every variable that any objective needs of it, in the largest window that any
      asks for at that epoch. Its start times are those that fit the longest window of its whole
      schedule, so lengths never change.
    - A group is as long as its shortest stream, and an epoch as its shortest group. Each group has
      its own shuffle in each epoch, so a longer one shows another part of itself each time. Tenure
      warns if an epoch covers under half of a group.
    - An `Evaluation` takes every group from its start, in order, with each stream's longest window.
      `shuffle=False` trains in that order too.
    - Edited objectives take effect with `tenure replace --data`, which refuses an edit that changes
      the groups or their lengths.

    There is no spatial sharding. A run is refused at its start if:

    - Streams of a group differ in timestep or start times. Dates are compared by their fields, so
      two calendars pair for as long as their dates agree.
    - A variable is unknown, or a window is longer than the data.
    - Times are unsorted or repeated, or uneven under a window above 1.
    - Streams of one domain differ in timestep, in a dimension's size or coordinate, or in a
      variable's dimensions or units.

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
                raise JobError(f"no objective uses the stream {name!r}; name it in one, or drop it")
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
