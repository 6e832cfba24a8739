"""What building a job's datasets shows, for the processes that never build them."""

import attrs

from tenure.job.kinds import SourceKind
from tenure.job.schedule import TRAINING


@attrs.frozen
class Lengths:
    """The kind, the sizes and the order of a job's data.

    Each worker reports one. The supervisor refuses a job whose workers' reports differ, and plans
    the run from it. The fields that do not decide the samples are left out of that comparison.
    """

    dataset: int | None
    """The training set's `len`. It is None for a stream, and for a dataset with no `__len__`."""
    epoch: int | None
    """The samples in an epoch, those that `drop_last` leaves out included. None if unknown."""
    order: str
    """Text that differs between two orders of the samples, such as a digest of a sampler's first
    epoch. It is empty if `shuffle` alone decides the order. Checkpoints record it."""
    sets: dict[str, int | None]
    """The size of each evaluation set, or None for one that is a stream."""
    groups: dict[str, int] = attrs.Factory(dict)
    """The length of each pairing group, if the data is a `tenure.Streams`."""
    warnings: tuple[str, ...] = attrs.field(default=(), eq=False)
    lanes: dict[str, int] = attrs.Factory(dict)
    """The number of lanes of each source that is a stream, by the source's name."""
    seeds: str = attrs.field(default="", eq=False)
    """A digest of the seeds that the job has set for its training data. Empty if it set none."""
    is_endless: bool = False
    """Whether the sampler or the batch sampler never comes to an epoch's end."""
    kind: SourceKind = SourceKind.INDEXED
    """The kind of the training data."""

    def kind_of(self, source: str) -> SourceKind:
        """Returns the kind of the source with this name. No evaluation set has a batch sampler."""
        if source == TRAINING:
            return self.kind
        return SourceKind.STREAMED if source in self.lanes else SourceKind.INDEXED
