"""This module seeds a rank's set-up, steps, microbatches and evaluations.

A restart must repeat a step's draws, so the global generators are seeded again at each of those
places. That would throw away a seed that the job has set. So the job's seeds are noted during the
set-up, and become part of all later ones.
"""

import contextlib

import attrs
import torch

from tenure.data.entropy import SeedWatch, entropy, watching
from tenure.data.seeds import derive, mixed_with, seed_generators
from tenure.job.declaration import Job
from tenure.loop.group import Group


class Seeding:
    """Seeds one rank's global generators, for the set-up and then for each *purpose*.

    A purpose is a label with some numbers, such as `("step", 7)`. Seeds are derived from it, so
    changing a label would change the bits of stored runs.
    """

    def __init__(self, job: Job, group: Group) -> None:
        self._job = job
        self._group = group
        is_cuda = group.device.type == "cuda"
        self._device = torch.cuda.default_generators[group.device.index] if is_cuda else None
        self._setting_up = contextlib.ExitStack()
        self._watch = SeedWatch()
        self._own: tuple[int, ...] = ()
        """This is part of each seed. It is empty unless the job seeded this rank unlike rank 0."""

    def begin_set_up(self) -> None:
        """Seeds all ranks alike, so that they build one model, and watches for the job's seeds."""
        seed = derive(self._job._build_seed, "train")
        seed_generators(seed, self._device)
        if not self._job._conventions.is_first_edition:
            # Generators that are made without a seed differ by rank, as they would without us.
            entropy.place = seed, self._group.rank // self._group.model_parallel
            self._watch = self._setting_up.enter_context(watching(self._device))

    def end_set_up(self, data_seeds: str) -> bool:
        """Settles the run's training seed with the other ranks. It is a collective.

        A run keeps the seed that its first set-up arrived at. Returns False if this set-up's seeds
        would have given another, and so are ignored.
        """
        self._setting_up.close()
        job, conventions = self._job, self._job._conventions
        if conventions.is_first_edition:
            return True
        own = mixed_with(job._own_build_seed, data_seeds, self._watch.seeds)
        wanted, known = zip(*self._group.gather((own, conventions.training_seed)), strict=True)
        # A failure may have come when only some hosts had heard of the settled seed.
        settled = next((seed for seed in known if seed is not None), wanted[0])
        job._follow(attrs.evolve(conventions, training_seed=settled))
        first_alike = wanted.index(own)
        self._own = (first_alike,) if first_alike else ()
        return bool(settled == wanted[0])

    def seed(self, *purpose: int | str) -> None:
        """Seeds the generators for the job's own code."""
        seed_generators(derive(self._job._training_seed, *purpose, *self._own), self._device)

    def for_collate(self, *purpose: int | str) -> int:
        """Returns the seed for `collate` and `prepare`, which does not depend on the rank."""
        return derive(self._job._training_seed, "collate", *purpose)
