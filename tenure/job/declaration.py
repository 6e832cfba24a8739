"""What a job file declares: a `Job`, with its `Evaluation` and its `Policy`.

Bad values are refused as these are made, so that the traceback points at the user's own line.
Members with a leading underscore are not for users, but the rest of Tenure may use them.
"""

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
"""The name of an evaluation set that was given without one."""

_CHOICES = {
    "on_bad_sample": ("fail", "substitute"),
    "on_bad_loss": ("fail", "skip"),
    "standby": ("warm", "none", None),
}


def whole(name: str, value: Any, least: int = 1) -> int:
    """Returns `value` as an int, or raises unless it is a whole number of at least `least`."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise JobError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _check_counts(spec: object, least: int, *names: str, optional: bool = True) -> None:
    """Checks that these fields are whole numbers, and makes them plain ints."""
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
    """Checks the fields that say how samples become a batch on the device."""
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
    """Refuses what is neither a map-style dataset nor a stream.

    `is_built` says that a function of the job has returned it. Only then may it be an iterator,
    since the function can be called for another.
    """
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
    """Returns whether `data` is a function or class that builds the dataset, and not one itself."""
    return callable(data) and not is_indexed(data)


def _set_defaults(spec: object, **values: Any) -> None:
    """Gives these values to the fields that are still None."""
    for name, value in values.items():
        if getattr(spec, name) is None:
            object.__setattr__(spec, name, value)


@attrs.frozen(kw_only=True)
class Policy:
    """What the supervisor does about failures, and how often the run's state is saved.

    Pass it as `Job(policy=...)`, or set a field with `--policy NAME=VALUE`, which works for a
    script too. It takes keywords only, and a bad value raises `JobError`.
    """

    retries: int = 3
    """How many failures in a row are retried without the run passing its highest step.

    After that the run saves a checkpoint and fails, or is held under `--hold`. A sample that fails
    to load is retried as often, and at least once. Misuse of the API is not retried.
    """
    step_timeout: float | None = None
    """The seconds after which a step counts as hung. Its stack is recorded, and it is killed.

    It also limits one evaluation batch, and a snapshot's calls of `state_dict`. None is 20 times
    the longest time seen and at least 60 s, and triples each time that it fires. A process's first
    step gets 30 minutes more, to compile. Any limit grows with the size of the state, and does not
    run while the step is saving that.

    Waiting for data, code outside the loop, building a dataset and the sampler have no limit. If
    they are slow you get a warning with stacks. Forming the process group and `run.parallel` get 30
    minutes, or with a `step_timeout`, 60 times that and at least 2 minutes.
    """
    sample_timeout: float | None = None
    """The seconds after which loading a sample counts as hung. None is as for `step_timeout`.

    The first item that a lane of a stream reads gets 30 minutes more, to open files and fill
    buffers.
    """
    on_bad_sample: Literal["fail", "substitute"] = "fail"
    """What happens when the run reaches a sample that still fails after its retries.

    `"fail"` fails the run, with the sample's ID, index and traceback. `"substitute"` trains on
    another sample, which the seed and the ID decide, and records an event. Up to 8 are tried. A
    stream has no substitutes.
    """
    loss_limit: float | None = None
    """A loss above this, or one that is not finite, fails the step before any optimizer runs.

    It does so on every rank, and names the step's samples. The step is tried once more, in case the
    hardware was at fault.
    """
    snapshot_every: int | None = None
    """The most steps between two snapshots. One follows each step while that costs under 2%."""
    checkpoint_every: int | None = None
    """The most steps between two checkpoints. One is written every ten minutes in any case."""
    checkpoint_frozen: bool = True
    """With False, checkpoints leave out frozen weights that are as the job constructs them."""
    standby: Literal["warm", "none"] | None = None
    """What is kept ready for a restart.

    `"warm"` keeps a process that has run the set-up and a warm-up step, and `"none"` keeps nothing.
    None keeps a forked process, and after a minute a warm one, if there is ample memory and the
    job does nothing that a second process must not repeat.
    """
    on_bad_loss: Literal["fail", "skip"] = "fail"
    """With `"skip"`, a step that breaks `loss_limit` is skipped, up to `retries` in a row."""
    keep_last: int = 3
    """How many of the newest checkpoints are kept."""
    keep_every: int | None = None
    """A checkpoint is written, and kept, at each multiple of this many steps."""
    keep_best: tuple[str, Literal["min", "max"], int] | None = None
    """Keeps the best checkpoints by a logged value, as in `("accuracy", "max", 2)`."""
    ignore: tuple[str, ...] = ()
    """The paths of objects that are not state, as a refusal prints them, such as `train().sim`."""

    def __attrs_post_init__(self) -> None:
        _check_counts(self, 0, "retries", optional=False)
        _check_counts(self, 1, "snapshot_every", "checkpoint_every", "keep_every")
        _check_counts(self, 1, "keep_last", optional=False)
        self._check_keep_best()
        self._check_ignore()
        self._check_above("step_timeout", 0, "a number of seconds above 0")
        self._check_above("sample_timeout", 0, "a number of seconds above 0")
        self._check_above("loss_limit", -math.inf, "a number")
        if not isinstance(self.checkpoint_frozen, bool):
            raise JobError(
                f"Policy's checkpoint_frozen must be True or False, not {self.checkpoint_frozen!r}"
            )
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                allowed = " or ".join(map(repr, choices))
                raise JobError(f"Policy's {name} must be {allowed}, not {value!r}")

    def _check_above(self, name: str, bound: float, expected: str) -> None:
        value = getattr(self, name)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is not None and not (is_number and value > bound):
            raise JobError(f"Policy's {name} must be {expected}, not {value!r}")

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

    def _check_ignore(self) -> None:
        given: Any = self.ignore
        paths = (given,) if isinstance(given, str) else given
        if not isinstance(paths, tuple | list) or not all(isinstance(each, str) for each in paths):
            raise JobError(
                f"Policy's ignore must be paths such as 'train().sim', not {given!r}; "
                "give the objects themselves to run.ignore"
            )
        object.__setattr__(self, "ignore", tuple(paths))

    def _is_checkpointed(self, step: int) -> bool:
        """Returns whether this policy asks for a checkpoint after this step."""
        return any(
            every and step % every == 0 for every in (self.checkpoint_every, self.keep_every)
        )


def sample_tries(policy: Policy) -> int:
    """Returns how often a sample is loaded before it is given up. It always gets one retry."""
    return max(policy.retries, 1) + 1


@attrs.frozen(kw_only=True, eq=False)
class Evaluation:
    """The data that the job's `evaluate` function may read, and when that function runs.

    Pass it as `Job(evaluation=...)`. It takes keywords only, and a bad value raises `JobError`. It
    uses the same workers and slots as training, but does not inherit the job's `collate`,
    `augment`, `prepare` or `on_cpu`.
    """

    data: Any
    """A dataset, a stream, a function that builds one, a dict of those by name, or a `DataLoader`.
    """
    batch_size: int = None  # type: ignore[assignment]
    """How many samples make a batch. It is needed, unless `data` is a `DataLoader`."""
    every: int | Literal["epoch"] = "epoch"
    """How many steps lie between two evaluations, or `"epoch"`. One also follows the last step."""
    initial: bool = False
    """Whether to evaluate before the first step too."""
    collate: Collate | None = None
    """Makes a list of samples into a batch. The default gives what a `DataLoader` gives."""
    augment: Augmentation | None = None
    """As for `Job`, but for the evaluation's samples."""
    prepare: Callable[[Any], Any] | None = None
    """As for `Job`, but for the evaluation's batches."""
    on_cpu: Collection[str | int] = ()
    """The top-level fields of a batch that are not moved to the device."""
    lanes: int | None = None
    """How many lanes each set that is a stream is read in."""
    # A checkpoint may hold a pickle of this class, so its fields must keep their names.
    _habits: LoaderExtras = attrs.field(default=LoaderExtras(), init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if is_loader(self.data):
            self._take_loader()
        _check_counts(self, 1, "batch_size", optional=False)
        _check_counts(self, 1, "lanes")
        if isinstance(self.every, str) and self.every != "epoch":
            raise JobError(f"Evaluation's every must be 'epoch' or a number, not {self.every!r}")
        if self.every != "epoch":
            _check_counts(self, 1, "every", optional=False)
        _check_preparation(self)
        if not self.sets or not all(name and isinstance(name, str) for name in self.sets):
            raise JobError("Evaluation's data must be a dataset, or a dict of them by name")
        for name, data in self.sets.items():
            if not is_factory(data):
                check_dataset(f"the evaluation set {name!r}", data)

    @property
    def _loader(self) -> LoaderExtras:
        """What the `DataLoader` that was given as `data`, if any, says beyond these fields."""
        return self._habits

    def _take_loader(self) -> None:
        """Replaces a `DataLoader` by its dataset, and takes its settings as defaults."""
        loader = unpack_loader(self.data)
        if loader.sampler or loader.batch_sampler or loader.batch_size is None:
            raise JobError(
                "an evaluation reads each sample once, in groups of batch_size, so its DataLoader "
                "cannot have a sampler or batch_size=None; give it a Subset instead"
            )
        object.__setattr__(self, "data", loader.dataset)
        object.__setattr__(self, "_habits", loader.extras)
        _set_defaults(self, batch_size=loader.batch_size, collate=loader.collate)

    @property
    def sets(self) -> Mapping[str, Any]:
        """Each evaluation set as it was given, by name."""
        return self.data if isinstance(self.data, dict) else {ONLY_SET: self.data}


@attrs.frozen(kw_only=True, eq=False)
class Job:
    """A training loop, and the samples that it trains on.

    A job file defines `job`: a `Job`, or a function that returns one. That function is called once
    for each version of the code, so `argparse` can live there. The file may import its neighbours.

    It takes keywords only, and a bad value raises `JobError`. It needs `train`, `data`, either
    `steps` or `epochs`, and a `batch_size` unless a `DataLoader` or a batch sampler decides that.

    ```python
    job = tenure.Job(
        train=train,
        data=TrainSet,
        batch_size=256,
        microbatch=64,
        steps=10_000,
        evaluation=tenure.Evaluation(data=TestSet, every=500, batch_size=64),
    )
    ```
    """

    train: Callable[[Any], object]
    """The training function. It is called with a `tenure.Run`, on every rank and at every restart.
    """
    data: Any
    """A map-style dataset, a stream, a `DataLoader`, or a function that builds a dataset or stream.

    The function is called in each worker, under one shared seed. Use one for connections and other
    handles that do not survive a fork. A `DataLoader` is never iterated: Tenure takes its dataset,
    its sampler and its settings.
    """
    batch_size: int | None = None
    """How many samples a step has, over all ranks. It must be left out with a `batch_sampler`."""
    steps: int | None = None
    """How many steps the run has. With 0 it only evaluates."""
    epochs: int | None = None
    """How many epochs the run has, in place of `steps`."""
    microbatch: int | None = None
    """The most samples in one forward pass. If it is given, it is halved when memory runs out."""
    ranks: int = 1
    """How many processes train on each host, with one GPU each if there are GPUs."""
    workers: int | None = None
    """How many processes load samples, up to 1,024. By default they are added as needed."""
    slots: int | None = None
    """How many samples shared memory holds. By default that follows from the first one's size.

    It must hold a batch, or an evaluation batch if that is larger. A stream needs two batches. With
    a stream or a batch sampler, add an evaluation batch.
    """
    seed: int = 0
    """Seeds the order of the samples, each sample and each step, with any seeds that the job sets.
    """
    shuffle: bool = True
    """Whether each epoch has a shuffle of its own. A stream is never shuffled."""
    sampler: Callable[[int, Any], Iterable[int]] | None = None
    """`sampler(epoch, dataset)` returns that epoch's indices, in place of the shuffle.

    Every epoch must have the same length, unless the sampler is endless.
    """
    collate: Collate | None = None
    """Makes a list of samples into a microbatch. It is seeded for each one, and owns its inputs.

    The default gives what a `DataLoader` gives, so ragged samples need their own.
    """
    augment: Augmentation | None = None
    """A `tenure.ValueAugmentation`, which changes each sample under that sample's seed."""
    prepare: Callable[[Any], Any] | None = None
    """Takes each microbatch once it is on the device, and returns what the loop gets.

    It runs last, seeded for each microbatch. Use it to build targets from compact labels.
    """
    on_cpu: Collection[str | int] = ()
    """The top-level fields of a batch, by key or position, that are not moved to the device."""
    evaluation: Evaluation | None = None
    """The evaluation sets, and when to evaluate."""
    policy: Policy = Policy()
    """What is done about failures, and how often state is saved."""
    lanes: int | None = None
    """How many lanes a stream is read in. Each is to the stream what a `DataLoader` worker is."""
    drop_last: bool | None = None
    """Whether an epoch's short last step is left out. The default is False, or the loader's."""
    batch_sampler: Callable[[int, Any], Iterable[Iterable[int]]] | None = None
    """`batch_sampler(epoch, dataset)` returns one list of indices for each microbatch.

    It takes the place of `batch_size`, `microbatch` and `sampler`.
    """
    microbatches: int | None = None
    """How many of the batch sampler's lists make a step, over all ranks.

    The default is the job file's `ranks` divided by `model_parallel`. Each rank needs one.
    """
    collate_in: Literal["consumer", "workers"] | None = None
    """Where `collate` runs: in the training process (`"consumer"`), or ahead of it (`"workers"`).

    By default it runs ahead whenever that is quicker and gives the same batch as in the consumer.
    If `data` is a `DataLoader`, the default is `"workers"`.
    """
    threads: int = 1
    """How many samples each worker loads at once, for storage that is slow to answer.

    If `workers` is None too, loads that wait get threads by themselves where that is safe.
    """
    model_parallel: int = 1
    """How many consecutive ranks get the same samples, for tensor parallelism."""
    # A checkpoint may hold a pickle of this class, so its fields must keep their names.
    _habits: LoaderExtras = attrs.field(default=LoaderExtras(), init=False, repr=False)
    _conventions: Conventions = attrs.field(default=Conventions(), init=False, repr=False)
    _own_build_seed: int = attrs.field(default=0, init=False, repr=False)
    """The build seed that a new run of this code would get. A run under way may have another."""
    _names_drop_last: bool = attrs.field(default=False, init=False, repr=False)
    """Whether the job or its loader gave `drop_last`. If not, the run's edition decides it."""

    def __attrs_post_init__(self) -> None:
        if not callable(self.train):
            raise JobError(f"Job's train must be a function, not {self.train!r}")
        _check_counts(self, 1, "ranks", "threads", "model_parallel", optional=False)
        _check_counts(self, 1, "batch_size", "microbatch", "microbatches", "lanes")
        _check_counts(self, 1, "epochs", "workers", "slots")
        if is_loader(self.data):
            self._take_loader()
        object.__setattr__(self, "_names_drop_last", self.drop_last is not None)
        _set_defaults(self, drop_last=False)
        if self.collate_in not in ("consumer", "workers", None):
            raise JobError(
                f"Job's collate_in must be 'consumer' or 'workers', not {self.collate_in!r}"
            )
        _check_callable(self, "sampler", "batch_sampler")
        _check_preparation(self)
        self._check_batching()
        _check_counts(self, 0, "steps")
        _check_counts(self, 0, "seed", optional=False)
        object.__setattr__(self, "_own_build_seed", self.seed)
        if (self.steps is None) == (self.epochs is None):
            raise JobError("a Job needs either steps or epochs, and not both")
        if not is_factory(self.data):
            check_dataset("Job's data", self.data)
        if not isinstance(self.evaluation, Evaluation | None):
            raise JobError(f"Job's evaluation must be a tenure.Evaluation, not {self.evaluation!r}")
        if not isinstance(self.policy, Policy):
            raise JobError(f"Job's policy must be a tenure.Policy, not {self.policy!r}")

    @property
    def _loader(self) -> LoaderExtras:
        """What the `DataLoader` that was given as `data`, if any, says beyond these fields."""
        return self._habits

    def _take_loader(self) -> None:
        """Replaces a `DataLoader` by its dataset, and takes its samplers and its settings."""
        if self.sampler or self.batch_sampler:
            raise JobError("a DataLoader has its own sampler, so leave out Job's")
        loader = unpack_loader(self.data)
        for name in ("shuffle", "sampler", "batch_sampler"):
            object.__setattr__(self, name, getattr(loader, name))
        object.__setattr__(self, "data", loader.dataset)
        object.__setattr__(self, "_habits", loader.extras)
        _set_defaults(
            self, collate=loader.collate, workers=loader.workers, drop_last=loader.drop_last
        )
        _set_defaults(self, collate_in="workers")
        if loader.batch_sampler:
            object.__setattr__(self, "sampler", None)
        elif loader.batch_size is None:  # Each of its samples is a batch already.
            _set_defaults(self, batch_size=self.microbatches or self._replicas)
            object.__setattr__(self, "microbatches", None)
            object.__setattr__(self, "microbatch", 1)
        elif (self.batch_size or 0) > loader.batch_size:  # The loader's batches are accumulated.
            _set_defaults(self, microbatch=loader.batch_size)
        else:
            _set_defaults(self, batch_size=loader.batch_size)

    def _check_batching(self) -> None:
        """Checks that either `batch_size` or a batch sampler, and not both, says what a step is."""
        if not isinstance(self.drop_last, bool):
            raise JobError(f"Job's drop_last must be True or False, not {self.drop_last!r}")
        if self.batch_sampler is None:
            if self.microbatches:
                raise JobError(
                    "Job's microbatches goes with batch_sampler; did you mean microbatch?"
                )
            _check_counts(self, 1, "batch_size", optional=False)
            return
        for name in ("batch_size", "microbatch", "sampler"):
            if getattr(self, name) is not None:
                raise JobError(
                    f"a batch sampler decides each microbatch, so leave out Job's {name}; "
                    "microbatches=N says how many of them make a step"
                )
        _set_defaults(self, microbatches=self._replicas)

    def _follow(self, conventions: Conventions) -> None:
        """Makes this process's copy of the job go by the conventions that its run has fixed."""
        object.__setattr__(self, "_conventions", conventions)
        if not self._names_drop_last:
            object.__setattr__(self, "drop_last", conventions.is_first_edition)

    @property
    def _build_seed(self) -> int:
        """The seed for building the datasets, and for the set-up."""
        return self.seed if (seed := self._conventions.build_seed) is None else seed

    @property
    def _training_seed(self) -> int:
        """The seed for the samples and the steps. Until it is settled, the build seed stands in."""
        return self._build_seed if (seed := self._conventions.training_seed) is None else seed

    @property
    def _replicas(self) -> int:
        """How many different shares of a batch the job's ranks train on."""
        return max(self.ranks // self.model_parallel, 1)

    @property
    def _ids_per_step(self) -> int:
        """How many sample IDs a step has: one per sample, or one per list of a batch sampler."""
        return self.microbatches or self.batch_size or 0

    def _collates_ahead(self, source: str) -> bool:
        """Returns whether only collators make the batches of the source with this name."""
        return self.collate_in == "workers" and self._spec_of(source).collate is not None

    def _spec_of(self, source: str) -> "Job | Evaluation":
        """Returns the declaration that says how the named source's samples become batches."""
        return self.evaluation if source and self.evaluation else self

    def main(self) -> None:
        """Makes `python job.py ARGS` do `tenure start job.py -- ARGS`.

        Call it under `if __name__ == "__main__":`.
        """
        names = sys._getframe(1).f_globals
        if names["__name__"] != "__main__":
            return  # Tenure itself is importing the file.
        if "__file__" not in names:
            raise JobError("job.main() needs a job file: a restart imports the job from there")
        name = next((name for name, value in names.items() if value is self), "job")
        sys.stdout.flush()
        command = ["-P", "-m", "tenure", "start", f"{names['__file__']}:{name}", "--"]
        os.execv(sys.executable, [sys.executable, *command, *sys.argv[1:]])
