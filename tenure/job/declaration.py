"""What a job file declares. Bad values are refused here, where the user wrote them."""

import contextlib
import math
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

import attrs

from tenure.job.conventions import Conventions
from tenure.job.dataloaders import (
    LoaderExtras,
    is_a,
    is_indexed,
    is_loader,
    is_stream,
    unpack_loader,
)
from tenure.job.errors import JobError
from tenure.job.plugins import Augmentation, GroupedFactory

Collate = Callable[[list[Any]], Any]
ONLY_SET = "evaluation"
_CHOICES = {
    "on_bad_sample": ("fail", "substitute"),
    "on_bad_loss": ("fail", "skip"),
    "standby": ("warm", "none", None),
}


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


def check_dataset(name: str, data: object, is_built: bool = False) -> None:
    """Refuses what is neither a map-style dataset nor a stream. A function may have built it."""
    if type(data) is dict or isinstance(data, str | bytes):
        raise JobError(
            f"{name} is a plain {type(data).__name__}; give a dataset, or a function that "
            "builds one"
        )
    if is_loader(data):
        raise JobError(
            f"{name} is a DataLoader whose settings cannot be taken from there; give the loader "
            "itself as the data, or else its .dataset"
        )
    if isinstance(data, Iterator) and not (is_built or is_a(data, "IterableDataset")):
        raise JobError(
            f"{name} is a {type(data).__name__}, which can be read only once; give the function "
            "that makes it"
        )
    if not (is_indexed(data) or is_stream(data)):
        raise JobError(f"{name} is a {type(data).__name__}, which has no __getitem__ or __iter__")


def is_factory(data: object) -> bool:
    return callable(data) and not is_indexed(data)


def _default(spec: object, **values: Any) -> None:
    for name, value in values.items():
        if getattr(spec, name) is None:
            object.__setattr__(spec, name, value)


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
    checkpoint_frozen: bool = True
    """With False, checkpoints leave out the frozen weights that are as the job constructs them."""
    standby: Literal["warm", "none"] | None = None
    """What is kept ready for a restart. None is a fork; "warm" has also rehearsed a step."""
    on_bad_loss: Literal["fail", "skip"] = "fail"
    keep_last: int = 3
    keep_every: int | None = None
    keep_best: tuple[str, Literal["min", "max"], int] | None = None
    """A logged name, which way is better, and how many checkpoints to keep for it."""

    def __attrs_post_init__(self) -> None:
        _normalise(self, 0, "retries", optional=False)
        _normalise(self, 1, "snapshot_every", "checkpoint_every", "keep_every")
        _normalise(self, 1, "keep_last", optional=False)
        self._check_keep_best()
        for name, above in (("step_timeout", 0), ("sample_timeout", 0), ("loss_limit", -math.inf)):
            value = getattr(self, name)
            number = isinstance(value, int | float) and not isinstance(value, bool)
            if value is not None and not (number and value > above):
                kind = "a number" if above else "a number of seconds above 0"
                raise JobError(f"Policy's {name} must be {kind}, not {value!r}")
        if not isinstance(self.checkpoint_frozen, bool):
            raise JobError(
                f"Policy's checkpoint_frozen must be True or False, not {self.checkpoint_frozen!r}"
            )
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                allowed = " or ".join(map(repr, choices))
                raise JobError(f"Policy's {name} must be {allowed}, not {value!r}")

    def _check_keep_best(self) -> None:
        given: Any = self.keep_best
        match given:
            case None:
                pass
            case [str(name), "min" | "max" as way, count]:
                best = name, way, whole("the count in Policy's keep_best", count)
                object.__setattr__(self, "keep_best", best)
            case _:
                raise JobError(
                    "Policy's keep_best must be a logged name, 'min' or 'max', and a count, such "
                    f"as ('accuracy', 'max', 2); not {given!r}"
                )

    def _is_checkpointed(self, step: int) -> bool:
        return any(
            every and step % every == 0 for every in (self.checkpoint_every, self.keep_every)
        )


def sample_tries(policy: Policy) -> int:
    return max(policy.retries, 1) + 1


@attrs.frozen(kw_only=True, eq=False)
class Evaluation:
    """What `evaluate` may read, and when it runs. `data` may be a dict of named sets."""

    data: Any
    batch_size: int = None  # type: ignore[assignment]
    """Needed, unless `data` is a `DataLoader`."""
    every: int | Literal["epoch"] = "epoch"
    initial: bool = False
    collate: Collate | None = None
    augment: Augmentation | None = None
    prepare: Callable[[Any], Any] | None = None
    on_cpu: Collection[str | int] = ()
    lanes: int | None = None
    _loader: LoaderExtras = attrs.field(default=LoaderExtras(), init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if is_loader(self.data):
            self._take_loader()
        _normalise(self, 1, "batch_size", optional=False)
        _normalise(self, 1, "lanes")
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

    def _take_loader(self) -> None:
        loader = unpack_loader(self.data)
        if loader.sampler or loader.batch_sampler or loader.batch_size is None:
            raise JobError(
                "an evaluation reads each sample once, in groups of batch_size, so its DataLoader "
                "cannot have a sampler or batch_size=None; give it a Subset instead"
            )
        object.__setattr__(self, "data", loader.dataset)
        object.__setattr__(self, "_loader", loader.extras)
        _default(self, batch_size=loader.batch_size, collate=loader.collate)

    @property
    def sets(self) -> Mapping[str, Any]:
        return self.data if isinstance(self.data, dict) else {ONLY_SET: self.data}


@attrs.frozen(kw_only=True, eq=False)
class Job:
    """A training loop and the samples that it trains on."""

    train: Callable[[Any], object]
    """Takes a `tenure.Run`."""
    data: Any
    batch_size: int | None = None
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
    lanes: int | None = None
    drop_last: bool | None = None
    """False, unless a `DataLoader` says otherwise."""
    batch_sampler: Callable[[int, Any], Iterable[Iterable[int]]] | None = None
    microbatches: int | None = None
    collate_in: Literal["consumer", "workers"] | None = None
    """The consumer, unless `data` is a `DataLoader`."""
    threads: int = 1
    """How many samples each worker loads at once."""
    model_parallel: int = 1
    """How many consecutive ranks get the same samples."""
    _loader: LoaderExtras = attrs.field(default=LoaderExtras(), init=False, repr=False)
    _conventions: Conventions = attrs.field(default=Conventions(), init=False, repr=False)
    _own_build_seed: int = attrs.field(default=0, init=False, repr=False)
    """What a new run of this import would have, which a run that is under way may not."""
    _names_drop_last: bool = attrs.field(default=False, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not callable(self.train):
            raise JobError(f"Job's train must be a function, not {self.train!r}")
        _normalise(self, 1, "ranks", "threads", "model_parallel", optional=False)
        _normalise(self, 1, "batch_size", "microbatch", "microbatches", "lanes")
        _normalise(self, 1, "epochs", "workers", "slots")
        if is_loader(self.data):
            self._take_loader()
        object.__setattr__(self, "_names_drop_last", self.drop_last is not None)
        _default(self, drop_last=False, collate_in="consumer")
        if self.collate_in not in ("consumer", "workers"):
            raise JobError(
                f"Job's collate_in must be 'consumer' or 'workers', not {self.collate_in!r}"
            )
        _check_callable(self, "sampler", "batch_sampler")
        _check_preparation(self)
        self._check_batching()
        _normalise(self, 0, "steps")
        _normalise(self, 0, "seed", optional=False)
        object.__setattr__(self, "_own_build_seed", self.seed)
        if (self.steps is None) == (self.epochs is None):
            raise JobError("a Job needs either steps or epochs, and not both")
        if not is_factory(self.data):
            check_dataset("Job's data", self.data)
        if not isinstance(self.evaluation, Evaluation | None):
            raise JobError(f"Job's evaluation must be a tenure.Evaluation, not {self.evaluation!r}")
        if not isinstance(self.policy, Policy):
            raise JobError(f"Job's policy must be a tenure.Policy, not {self.policy!r}")

    def _take_loader(self) -> None:
        if self.sampler or self.batch_sampler:
            raise JobError("a DataLoader has its own sampler, so leave out Job's")
        loader = unpack_loader(self.data)
        for name in ("shuffle", "sampler", "batch_sampler"):
            object.__setattr__(self, name, getattr(loader, name))
        object.__setattr__(self, "data", loader.dataset)
        object.__setattr__(self, "_loader", loader.extras)
        _default(self, collate=loader.collate, workers=loader.workers, drop_last=loader.drop_last)
        _default(self, collate_in="workers")
        if loader.batch_sampler:
            object.__setattr__(self, "sampler", None)
        elif loader.batch_size is None:  # Each of its samples is a batch already.
            _default(self, batch_size=self.microbatches or self._replicas)
            object.__setattr__(self, "microbatches", None)
            object.__setattr__(self, "microbatch", 1)
        elif (self.batch_size or 0) > loader.batch_size:
            _default(self, microbatch=loader.batch_size)
        else:
            _default(self, batch_size=loader.batch_size)

    def _check_batching(self) -> None:
        if not isinstance(self.drop_last, bool):
            raise JobError(f"Job's drop_last must be True or False, not {self.drop_last!r}")
        if self.batch_sampler is None:
            if self.microbatches:
                raise JobError(
                    "Job's microbatches goes with batch_sampler; did you mean microbatch?"
                )
            return _normalise(self, 1, "batch_size", optional=False)
        for name in ("batch_size", "microbatch", "sampler"):
            if getattr(self, name) is not None:
                raise JobError(
                    f"a batch sampler decides each microbatch, so leave out Job's {name}; "
                    "microbatches=N says how many of them make a step"
                )
        _default(self, microbatches=self._replicas)

    def _follow(self, conventions: Conventions) -> None:
        """Makes this process's copy of the job go by what its run has fixed."""
        object.__setattr__(self, "_conventions", conventions)
        if not self._names_drop_last:
            object.__setattr__(self, "drop_last", conventions.is_first_edition)

    @property
    def _build_seed(self) -> int:
        return self.seed if (seed := self._conventions.build_seed) is None else seed

    @property
    def _training_seed(self) -> int:
        return self._build_seed if (seed := self._conventions.training_seed) is None else seed

    @property
    def _replicas(self) -> int:
        return max(self.ranks // self.model_parallel, 1)

    @property
    def _ids_per_step(self) -> int:
        """In a step."""
        return self.microbatches or self.batch_size or 0

    def _collates_ahead(self, source: str) -> bool:
        return self.collate_in == "workers" and self._spec_of(source).collate is not None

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
