"""A job's plain values, for the processes that never import the user's code."""

from typing import Literal

import attrs

from tenure.job.dataloaders import is_stream
from tenure.job.declaration import Evaluation, Job, Policy
from tenure.job.errors import JobError


@attrs.frozen(kw_only=True)
class JobSummary:
    """All that the supervisor knows of a job before its datasets are built.

    The template that has imported the job file makes one. The supervisor puts the command line's
    values into it, and then makes a `Plan` of it.
    """

    # These are the `Job`'s fields of the same names.
    batch_size: int | None
    microbatches: int | None = None
    microbatch: int | None
    steps: int | None
    epochs: int | None
    ranks: int
    model_parallel: int = 1
    workers: int | None
    threads: int = 1
    slots: int | None
    seed: int
    shuffle: bool
    drop_last: bool = False
    policy: Policy

    # These stand for the `Job`'s code and data, which cannot be sent.
    has_sampler: bool
    has_collators: bool = False
    """Whether some `collate` must run in collators. If not, a rank may yet ask for them."""
    length: int | None
    """The dataset's length, if that is known without building it."""
    augmentations: str = ""
    """The augmentations as text. The workers and the consumers must agree on them."""
    warnings: tuple[str, ...] = ()

    # These describe the job's `Evaluation`.
    sets: tuple[str, ...] = ()
    """The names of the evaluation sets. A job with no evaluation has none."""
    group_size: int = 0
    """The evaluation's `batch_size`."""
    evaluate_every: int | Literal["epoch"] = "epoch"
    evaluate_initially: bool = False

    edition: int = 2
    """The edition of the run's `Conventions`."""
    is_script: bool = False
    """Whether this stands for a script, which loads its own data and has no known length."""

    @property
    def has_batch_sampler(self) -> bool:
        """Whether the job has one. It then has `microbatches`, and no `batch_size`."""
        return self.microbatches is not None

    @property
    def ids_per_step(self) -> int:
        """How many sample IDs a step has: one per sample, or one per list of a batch sampler."""
        return self.microbatches or self.batch_size or 0

    @classmethod
    def of_script(cls) -> "JobSummary":
        """Returns what every script is taken to declare."""
        return cls(
            batch_size=None,
            microbatch=None,
            steps=None,
            epochs=None,
            ranks=1,
            workers=None,
            slots=None,
            seed=0,
            shuffle=False,
            policy=Policy(),
            has_sampler=False,
            length=None,
            is_script=True,
        )

    @classmethod
    def of(cls, job: Job) -> "JobSummary":
        """Sums up a job, or refuses it if its `DataLoader` cannot be followed faithfully."""
        specs: list[Job | Evaluation] = [job, job.evaluation] if job.evaluation else [job]
        ignored = [note for spec in specs for note in spec._loader.unhonoured]
        flaws = [flaw for spec in specs for flaw in spec._loader.unfaithful]
        # A run of the first edition may have begun with such a loader, so it is only warned.
        if flaws and not job._conventions.is_first_edition:
            raise JobError(f"the DataLoader cannot be used: {flaws[0]}")
        has_length = hasattr(type(job.data), "__len__") and not is_stream(job.data)
        copied = attrs.fields_dict(cls).keys() & attrs.fields_dict(Job).keys()
        summary = cls(
            **{name: getattr(job, name) for name in copied},
            has_sampler=job.sampler is not None,
            has_collators=job.collate_in == "workers" and any(spec.collate for spec in specs),
            length=len(job.data) if has_length else None,
            augmentations=repr((job.augment, job.evaluation and job.evaluation.augment)),
            warnings=(*ignored, *(f"the DataLoader: {flaw}" for flaw in flaws)),
            edition=job._conventions.edition,
        )
        if job.evaluation is None:
            return summary
        return attrs.evolve(
            summary,
            sets=tuple(job.evaluation.sets),
            group_size=job.evaluation.batch_size,
            evaluate_every=job.evaluation.every,
            evaluate_initially=job.evaluation.initial,
        )
