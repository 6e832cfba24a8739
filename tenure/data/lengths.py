"""What building a job's datasets shows."""

import attrs


@attrs.frozen
class Lengths:
    dataset: int | None
    epoch: int | None
    """Samples per epoch, the remainder included."""
    order: str
    """A digest of the sampler's first epoch, and how streams are grouped."""
    sets: dict[str, int | None]
    """A streamed set's size is not known."""
    groups: dict[str, int] = attrs.Factory(dict)
    """The length of each pairing group of streams."""
    warnings: tuple[str, ...] = attrs.field(default=(), eq=False)
    lanes: dict[str, int] = attrs.Factory(dict)
    """Of each source that is a stream."""
    seeds: str = attrs.field(default="", eq=False)
    """A digest of the seeds that were set for the datasets and their generators, if any were."""
    is_endless: bool = False
    """The sampler or the batch sampler never comes to an epoch's end."""
