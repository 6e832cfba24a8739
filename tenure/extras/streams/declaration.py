"""What a job declares about its streams. Nothing is opened here."""

from collections.abc import Mapping, Sequence

from tenure.extras.streams.needs import Needs, Objective, merge, pairing_groups
from tenure.extras.streams.stream import Stream
from tenure.job.errors import JobError
from tenure.job.plugins import Grouped, GroupedFactory


class Streams(GroupedFactory):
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

    def __call__(self) -> Grouped:
        """Opens the streams, and refuses those that do not fit together."""
        try:
            from tenure.extras.streams.dataset import StreamDataset
        except ModuleNotFoundError as error:
            raise JobError(f"streams need {error.name}: install Tenure's `streams` extra") from None
        return StreamDataset(self.streams, self.needs, self.groups)


def _holds(mapping: object, kind: type) -> bool:
    if not isinstance(mapping, Mapping) or not mapping:
        return False
    return all(isinstance(name, str) and isinstance(v, kind) for name, v in mapping.items())
