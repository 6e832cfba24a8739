"""The three kinds of data that a job can have.

A worker chooses the kind once, when it has built the job's datasets (see `tenure.data.datasets`).
The processes that never import the job find that choice in their `Schedule`.
"""

import enum


class SourceKind(enum.Enum):
    """How a dataset is read, which decides what a sample ID stands for and how an epoch ends."""

    INDEXED = "indexed"
    """A map-style dataset, with or without a sampler.

    A sample ID stands for one sample. All epochs have the same length, which is known in advance.
    """

    BATCHED = "batched"
    """A map-style dataset under a batch sampler.

    A sample ID stands for one of the sampler's lists, which is a whole microbatch in one slot.
    EpochSetter may differ in length, so the slots of an epoch's last step say that it is the last.
    """

    STREAMED = "streamed"
    """An iterable dataset, which is read in lanes.

    A sample ID stands for one item, but which item is known only once the lanes have been read
    that far. An epoch ends when the lanes run out.
    """
