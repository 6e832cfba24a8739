"""What a run fixes as it begins: its seeds, and the edition of the rules that pick its samples.

They are recorded in `run.json` and in every checkpoint. A run keeps them for good, so neither an
upgrade of Tenure nor a seed that is taken from the clock can change its samples in mid-run.
"""

import secrets
from typing import Any

import attrs
import cattrs

from tenure.job.notice import Notice

IMPORTING_AGAIN = "the import draws random numbers, so the job is imported again under its own seed"
OTHER_SEEDS = Notice(
    "the job now sets other seeds than when this run began. The run goes on with its own, so that "
    "its samples stay the same; to train with the new ones, start a new run with another --name"
)


@attrs.frozen(kw_only=True)
class Conventions:
    """The seeds of a run, and its edition.

    The seeds become known one after another, since each depends on the seeds that the job's own
    code has set before it: first as the job file is imported, and then in the first set-up.
    """

    edition: int = 2
    """Which rules pick the run's samples. A new run has edition 2.

    Runs that recorded no edition have 1. In edition
    1 only `Job(seed=)` shapes the run, each dataset is built under a seed of its own, `drop_last`
    defaults to True, a stream's shards decide its lanes, and under `drop_last` the first host that
    runs out of a stream ends the epoch.
    """
    import_seed: int = 0
    """The seed under which the job file is imported: `Job(seed=)`, if the import draws any numbers.
    """
    build_seed: int | None = None
    """The seed for building the datasets and for the set-up. It adds those that the import set.

    For a script, which Tenure does not seed, it stands for the system's entropy.
    """
    training_seed: int | None = None
    """The seed for the samples and the steps. It adds the datasets' and those of rank 0's set-up.
    """

    @property
    def is_first_edition(self) -> bool:
        return self.edition == 1

    @property
    def is_settled(self) -> bool:
        """Whether all that decides the samples is known, so that they can be loaded."""
        return self.is_first_edition or self.training_seed is not None

    @classmethod
    def recorded_in(cls, record: dict[str, Any]) -> "Conventions":
        """Reads the conventions from the contents of `run.json`, or from a checkpoint's block."""
        return cattrs.structure(record["conventions"], cls)

    @classmethod
    def for_new_script(cls) -> "Conventions":
        return cls(build_seed=secrets.randbits(63))

    def to_record(self) -> dict[str, Any]:
        """Returns the key under which `run.json` and checkpoints record the conventions."""
        return {"conventions": attrs.asdict(self)}
