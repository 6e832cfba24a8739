"""This module runs a script up to its training call, and makes a `Job` of the data found there."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import attrs
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

from tenure.actors.template.code import Code
from tenure.actors.template.script import Script, ScriptSurvey
from tenure.job.dataloaders import is_loader, is_stream, unpack_loader
from tenure.job.declaration import Job
from tenure.job.summary import JobSummary
from tenure.loop.lone import offer_group
from tenure.scripts import reading
from tenure.scripts.role import Role

Lists = Sequence[Sequence[int]]
Deal = Callable[[int], Sequence[Lists]]
"""Takes an epoch, and gives each rank's lists of indices as the framework would."""

_LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_RELEASED_FROM = 1 << 16  # Elements of a parameter.


@attrs.frozen(kw_only=True)
class Training:
    """What an adapter has found out about a training, at the moment when the script starts it."""

    loader: Any
    deal: Deal
    epoch_batches: int | None
    """For each rank, before any limit."""
    most_batches: int | None = None
    accumulation: int
    steps: int | None
    epochs: int | None = None
    seed: int
    model: torch.nn.Module
    folder: str = ""


class Dealt:
    """A batch sampler whose lists come in the order of a step's shares: rank by rank."""

    def __init__(self, training: Training) -> None:
        self._deal, self._most = training.deal, training.most_batches or training.epoch_batches
        self._accumulation, self._epoch = training.accumulation, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Sequence[int]]:
        hands = self._deal(self._epoch)
        count = min(*map(len, hands), self._most or len(hands[0]))
        for first in range(0, count, self._accumulation):
            for hand in hands:
                yield from hand[first : min(first + self._accumulation, count)]


def lists_of(loader: Any, epoch: int) -> Lists:
    """One epoch of a loader's indices, with no sample loaded."""
    batches = loader.batch_sampler
    for each in (loader.sampler, batches, getattr(batches, "sampler", None)):
        if callable(set_epoch := getattr(each, "set_epoch", None)):
            set_epoch(epoch)
    return [[index] for index in loader.sampler] if batches is None else list(map(list, batches))


class Probing(Role):
    """The role of a process that runs the script as a lone rank, and gives its job to `done`."""

    def __init__(
        self, code: Code, script: Script, done: Callable[[Job, JobSummary, ScriptSurvey], NoReturn]
    ) -> None:
        super().__init__(code, script, 0, range(1), 1, torch.cuda.is_available())
        self._warnings: list[str] = []
        self.warn = self._warnings.append
        self._done = done
        self._environment = dict(os.environ)

    def run_script(self) -> None:
        os.environ.pop("MASTER_ADDR", None)
        os.environ["WANDB_MODE"] = "disabled"
        if self.script.ranks > 1:  # A script may insist on being distributed.
            os.environ.update(_LONE_RANK)
        offer_group()
        if reading.most_training_calls(reading.parse(self._code)) > 1:
            self.warn(
                "the script seems to train more than once; `tenure run` supervises the first "
                "training, and will end with an error at a second"
            )
        super().run_script()

    def check_loader(self, loader: Any) -> None:
        if not is_loader(loader):
            self.refuse(
                f"the training data is a {type(loader).__name__}, and `tenure run` can feed only "
                "what one DataLoader would"
            )
        if not type(loader).__iter__.__module__.startswith(("torch.", "torchdata.")):
            self.refuse(
                f"{type(loader).__name__} has an __iter__ of its own, which Tenure's workers "
                "would never call; move that work into the dataset or the collate function"
            )

    def finish(self, training: Training) -> NoReturn:
        if os.environ.get("CUDA_VISIBLE_DEVICES") != self._environment.get("CUDA_VISIBLE_DEVICES"):
            self.warn("the script sets CUDA_VISIBLE_DEVICES too late; set it before `tenure run`")
        batches = training.accumulation * self.script.ranks
        job = _job(training, batches)
        job._follow(self._code.conventions)
        summary = JobSummary.of(job)
        warnings = *summary.warnings, *self._warnings
        survey = ScriptSurvey(
            *(job.seed, training.loader.batch_size, training.accumulation, training.steps),
            *(training.epoch_batches, job.collate is not None, training.folder, self.generators),
        )
        self._leave(training.model)
        self._done(job, attrs.evolve(summary, warnings=warnings, script_batches=batches), survey)

    def _leave(self, model: torch.nn.Module) -> None:
        """This process stays for its data, and its forks are no ranks."""
        Role.current = None
        if dist.is_initialized():
            dist.destroy_process_group()
        for name in (*_LONE_RANK, "MASTER_ADDR", "WANDB_MODE"):
            os.environ.pop(name, None)
            os.environ.update({name: self._environment[name]} if name in self._environment else {})
        for parameter in model.parameters():
            if type(parameter) is torch.nn.Parameter and parameter.numel() >= _RELEASED_FROM:
                parameter.data = parameter.data.new_empty(0)
        torch.cuda.empty_cache()


def _job(training: Training, batches: int) -> Job:
    loader = training.loader
    length = {"epochs": training.epochs} if training.steps is None else {"steps": training.steps}
    options: dict[str, Any] = {"train": print, "seed": training.seed, **length}
    if is_stream(loader.dataset):
        size = {"batch_size": loader.batch_size * batches} if loader.batch_size else {}
        options |= size or {"microbatches": batches}
        return Job(data=loader, lanes=max(loader.num_workers, 1), **options)
    dealt = DataLoader(
        loader.dataset,
        batch_sampler=Dealt(training),  # type: ignore[arg-type]
        collate_fn=unpack_loader(loader).collate or default_collate,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
    )
    return Job(data=dealt, microbatches=batches, drop_last=False, **options)
