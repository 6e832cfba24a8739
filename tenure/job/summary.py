"""A job's plain values, for the processes that never import the user's code."""

from typing import Literal

import attrs

from tenure.job.dataloaders import is_stream
from tenure.job.declaration import Evaluation, Job, Policy
from tenure.job.errors import JobError


@attrs.frozen(kw_only=True)
class JobSummary:
    batch_size: int
    """With a batch sampler, it counts microbatches."""
    steps: int | None
    epochs: int | None
    microbatch: int | None
    ranks: int
    workers: int | None
    slots: int | None
    seed: int
    shuffle: bool
    policy: Policy
    has_sampler: bool
    length: int | None
    """Of the dataset, if that is known without building it."""
    augmentations: str = ""
    """As text. The workers and the consumers must agree on them."""
    sets: tuple[str, ...] = ()
    group_size: int = 0
    evaluate_every: int | Literal["epoch"] = "epoch"
    evaluate_initially: bool = False
    drop_last: bool = False
    edition: int = 2
    """Of the run's conventions."""
    microbatches: int | None = None
    has_collators: bool = False
    threads: int = 1
    model_parallel: int = 1
    warnings: tuple[str, ...] = ()
    script_batches: int = 0
    """Under `tenure run`, how many of the script's own batches a step has on all ranks."""

    @property
    def ids_per_step(self) -> int:
        return self.microbatches or self.batch_size

    @property
    def has_batch_sampler(self) -> bool:
        return self.microbatches is not None

    @classmethod
    def of(cls, job: Job) -> "JobSummary":
        shared = attrs.fields_dict(cls).keys() & attrs.fields_dict(Job).keys()
        specs: list[Job | Evaluation] = [job, job.evaluation] if job.evaluation else [job]
        notes = [note for spec in specs for note in spec._loader.unhonoured]
        flaws = [flaw for spec in specs for flaw in spec._loader.unfaithful]
        if flaws and not job._conventions.is_first_edition:  # Those runs have begun without it.
            raise JobError(f"the DataLoader cannot be used: {flaws[0]}")
        has_length = hasattr(type(job.data), "__len__") and not is_stream(job.data)
        outline = cls(
            **{name: getattr(job, name) for name in shared - {"batch_size"}},
            batch_size=job._ids_per_step,
            has_sampler=job.sampler is not None,
            has_collators=job.collate_in == "workers" and any(spec.collate for spec in specs),
            augmentations=repr((job.augment, job.evaluation and job.evaluation.augment)),
            length=len(job.data) if has_length else None,
            warnings=tuple(f"the DataLoader: {note}" for note in notes + flaws),
            edition=job._conventions.edition,
        )
        if job.evaluation is None:
            return outline
        return attrs.evolve(
            outline,
            sets=tuple(job.evaluation.sets),
            group_size=job.evaluation.batch_size,
            evaluate_every=job.evaluation.every,
            evaluate_initially=job.evaluation.initial,
        )
