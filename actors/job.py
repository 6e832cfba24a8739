"""What a job file declares. Bad values are refused here, where the user wrote them."""

import contextlib
import math
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal

import attrs

from .errors import JobError
from .plugins import Augmentation, GroupedFactory

Collate = Callable[[list[Any]], Any]
ONLY_SET = "evaluation"


def whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise JobError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _normalise(spec: object, least: int, *names: str, optional: bool = True) -> None:
    for name in names:
        value = getattr(spec, name)
        if value is not None or not optional:
            object.__setattr__(spec, name, whole(f"{type(spec).__name__}'s {name}", value, least))


def _check_callable(spec: object, *names: str) -> None:
    for name in names:
        value = getattr(spec, name)
        if value is not None and not callable(value):
            raise JobError(f"{type(spec).__name__}'s {name} must be a function, not {value!r}")


def _check_preparation(spec: "Job | Evaluation") -> None:
    _check_callable(spec, "collate", "prepare")
    owner, augment = type(spec).__name__, spec.augment
    if not isinstance(augment, Augmentation | None):
        raise JobError(f"{owner}'s augment must be a tenure.ValueAugmentation, not {augment!r}")
    if not isinstance(spec.on_cpu, list | tuple | set | frozenset):
        raise JobError(f"{owner}'s on_cpu must be a list of fields, not {spec.on_cpu!r}")
    if augment and isinstance(spec.data, GroupedFactory):
        raise JobError(f"{owner}'s augment is for volumes, and cannot be used with Streams")
    if augment and (moved := augment.deferred_field) is not None and moved in spec.on_cpu:
        raise JobError(f"{moved!r} is augmented on the device, so it cannot be on_cpu")


def check_dataset(name: str, data: object) -> None:
    """Refuses what cannot be a map-style dataset."""
    if any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__):
        raise JobError(
            f"{name} is an IterableDataset, which is not supported yet: Tenure loads samples by "
            "index, so give it a dataset with __getitem__"
        )
    if type(data) is dict or isinstance(data, str | bytes):
        raise JobError(
            f"{name} is a plain {type(data).__name__}; give a dataset with __getitem__, "
            "or a function that builds one"
        )
    if not _is_indexed(data):
        hint = " (pass its .dataset)" if type(data).__name__ == "DataLoader" else ""
        raise JobError(f"{name} is a {type(data).__name__}, which has no __getitem__{hint}")


def is_factory(data: object) -> bool:
    return callable(data) and not _is_indexed(data)


def _is_indexed(data: object) -> bool:
    return hasattr(type(data), "__getitem__") or hasattr(type(data), "__getitems__")


@attrs.frozen(kw_only=True)
class Policy:
    """What the supervisor does about failures, and how often state is saved."""

    retries: int = 3
    step_timeout: float | None = None
    sample_timeout: float | None = None
    on_bad_sample: Literal["fail", "substitute"] = "fail"
    loss_limit: float | None = None
    snapshot_every: int | None = None
    checkpoint_every: int | None = None

    def __attrs_post_init__(self) -> None:
        _normalise(self, 0, "retries", optional=False)
        _normalise(self, 1, "snapshot_every", "checkpoint_every")
        for name, above in (("step_timeout", 0), ("sample_timeout", 0), ("loss_limit", -math.inf)):
            value = getattr(self, name)
            number = isinstance(value, int | float) and not isinstance(value, bool)
            if value is not None and not (number and value > above):
                kind = "a number" if above else "a number of seconds above 0"
                raise JobError(f"Policy's {name} must be {kind}, not {value!r}")
        if self.on_bad_sample not in ("fail", "substitute"):
            raise JobError(
                f"Policy's on_bad_sample must be 'fail' or 'substitute', not {self.on_bad_sample!r}"
            )


def sample_attempts(policy: Policy) -> int:
    return max(policy.retries, 1) + 1


@attrs.frozen(kw_only=True, eq=False)
class Evaluation:
    """What `evaluate` may read, and when it runs. `data` may be a dict of named sets."""

    data: Any
    batch_size: int
    every: int | Literal["epoch"] = "epoch"
    initial: bool = False
    collate: Collate | None = None
    augment: Augmentation | None = None
    prepare: Callable[[Any], Any] | None = None
    on_cpu: Collection[str | int] = ()

    def __attrs_post_init__(self) -> None:
        _normalise(self, 1, "batch_size", optional=False)
        if isinstance(self.every, str) and self.every != "epoch":
            raise JobError(f"Evaluation's every must be 'epoch' or a number, not {self.every!r}")
        if self.every != "epoch":
            _normalise(self, 1, "every", optional=False)
        _check_preparation(self)
        if not self.sets or not all(name and isinstance(name, str) for name in self.sets):
            raise JobError("Evaluation's data must be a dataset, or a dict of them by name")
        for name, data in self.sets.items():
            if not is_factory(data):
                check_dataset(f"the evaluation set {name!r}", data)

    @property
    def sets(self) -> Mapping[str, Any]:
        return self.data if isinstance(self.data, dict) else {ONLY_SET: self.data}


@attrs.frozen(kw_only=True, eq=False)
class Job:
    """A training loop and the samples that it trains on."""

    train: Callable[[Any], object]
    """Takes a `tenure.Run`."""
    data: Any
    batch_size: int
    steps: int | None = None
    epochs: int | None = None
    microbatch: int | None = None
    ranks: int = 1
    workers: int | None = None
    slots: int | None = None
    seed: int = 0
    shuffle: bool = True
    sampler: Callable[[int, Any], Iterable[int]] | None = None
    collate: Collate | None = None
    augment: Augmentation | None = None
    prepare: Callable[[Any], Any] | None = None
    on_cpu: Collection[str | int] = ()
    evaluation: Evaluation | None = None
    policy: Policy = Policy()

    def __attrs_post_init__(self) -> None:
        if not callable(self.train):
            raise JobError(f"Job's train must be a function, not {self.train!r}")
        _check_callable(self, "sampler")
        _check_preparation(self)
        _normalise(self, 1, "batch_size", "ranks", optional=False)
        _normalise(self, 1, "epochs", "microbatch", "workers", "slots")
        _normalise(self, 0, "steps")
        _normalise(self, 0, "seed", optional=False)
        if (self.steps is None) == (self.epochs is None):
            raise JobError("a Job needs either steps or epochs, and not both")
        if not is_factory(self.data):
            check_dataset("Job's data", self.data)
        if not isinstance(self.evaluation, Evaluation | None):
            raise JobError(f"Job's evaluation must be a tenure.Evaluation, not {self.evaluation!r}")
        if not isinstance(self.policy, Policy):
            raise JobError(f"Job's policy must be a tenure.Policy, not {self.policy!r}")

    def _spec_of(self, source: str) -> "Job | Evaluation":
        """What says how the samples of this source are made into batches."""
        return self.evaluation if source and self.evaluation else self

    def main(self) -> None:
        """Makes `python job.py ARGS` do `tenure start job.py -- ARGS`."""
        names = sys._getframe(1).f_globals
        if names["__name__"] != "__main__":
            return  # Tenure itself is importing the file.
        if "__file__" not in names:
            raise JobError("job.main() needs a job file: a restart imports the job from there")
        name = next((name for name, value in names.items() if value is self), "job")
        sys.stdout.flush()
        command = ["-P", "-m", "tenure", "start", f"{names['__file__']}:{name}", "--"]
        os.execv(sys.executable, [sys.executable, *command, *sys.argv[1:]])


@attrs.frozen(kw_only=True)
class JobSummary:
    """A job's plain values, for the processes that never import the user's code."""

    batch_size: int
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

    @classmethod
    def of(cls, job: Job) -> "JobSummary":
        shared = attrs.fields_dict(cls).keys() & attrs.fields_dict(Job).keys()
        outline = cls(
            **{name: getattr(job, name) for name in shared},
            has_sampler=job.sampler is not None,
            augmentations=repr((job.augment, job.evaluation and job.evaluation.augment)),
            length=len(job.data) if hasattr(type(job.data), "__len__") else None,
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
