"""What a run fixes as it begins: its seeds, and the edition of the rules that pick its samples.

They are recorded in `run.json` and in every checkpoint. A run keeps them for good, so neither an
upgrade of Tenure nor a seed that is taken from the clock can change its samples in mid-run.
"""

from typing import Any

import attrs
import cattrs

IMPORTING_AGAIN = "the import draws random numbers, so the job is imported again under its own seed"
OTHER_SEEDS = (
    "the job now sets other seeds than when this run began, and the run goes on with its own; "
    "to train with the new ones, start a new run in another --run-dir"
)


@attrs.frozen(kw_only=True)
class Conventions:
    """The seeds become known one after another, since each may depend on the code run before it."""

    edition: int = 2
    """Runs that recorded none have edition 1, and so do scripts, whose framework seeds them.

    In edition 1 only `Job(seed=)` shapes the run, each dataset is built under a seed of its own,
    `drop_last` defaults to True, a stream's shards decide its lanes, and under `drop_last` the
    first host that runs out of a stream ends the epoch.
    """
    import_seed: int = 0
    """What the job file is imported under: `Job(seed=)`, if the import draws random numbers."""
    build_seed: int | None = None
    """For building the datasets and for the set-up. It adds the seeds that the import has set."""
    training_seed: int | None = None
    """For the samples and the steps. It adds the seeds of the datasets and of rank 0's set-up."""

    @property
    def is_first_edition(self) -> bool:
        return self.edition == 1

    @property
    def is_settled(self) -> bool:
        """Whether all that decides the samples is known, so that they can be loaded."""
        return self.is_first_edition or self.training_seed is not None

    @classmethod
    def recorded_in(cls, record: dict[str, Any]) -> "Conventions":
        """Takes the contents of `run.json`, or a checkpoint's block."""
        return cattrs.structure(record.get("conventions", {"edition": 1}), cls)

    def to_record(self) -> dict[str, Any]:
        return {"conventions": attrs.asdict(self)}
