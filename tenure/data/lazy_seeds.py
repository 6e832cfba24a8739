"""Leaves the global generators unseeded for a quick dataset that does not use them.

Seeding takes as long as the quickest loads do. So a dataset's first loads are seeded, timed and
watched. If they are quick, none has used a generator, and the dataset's source shows that its loads
only read, the later ones run unseeded. Only what costs nothing is still set for each:
`torch.initial_seed()`, and the seeds of generators that are made without one.

It is the source that makes this safe. No check of the generators could see a load copy their state,
and a load that had cached a wrong draw would return it again. But other code in the worker, such as
a sampler, may change the dataset after its source was read. So an unseeded generator is put in a
state that no draw and no seeding leaves it in. A load that uses it after all is noticed, and is
done again with its seed. All later loads are then seeded.

Invariant: a worker repeats at most one load of a dataset, and none while that stays as it was read.
"""

import contextlib
import ctypes
import functools
import statistics
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from numpy.random.mtrand import get_bit_generator

from tenure.data.entropy import count_state_reads, entropy
from tenure.data.sample_seeds import SampleSeeder
from tenure.data.source import Fetch

TIMED_LOADS = 256
_QUICK_S = 50e-6  # Beside a slower load, seeding does not count.
_FEWEST_UNSEEDED = 8  # A shorter run, such as a failed sample's next try, is always seeded.

# Torch's engine begins with its seed, the draws left until a twist, whether it has been seeded,
# the position of the next draw and the first word.
_ENGINE = struct.Struct("QiB3xII")
_ENGINE_WITHIN_BYTES = 256
_NEXT = 4  # In words of 32 bits.
_SEEDED_BYTE = 12
# Torch and `random` draw from these states, but refuse to be set to them. So a load that has copied
# one by a way that nothing else notices gets one of these errors.
_PAST_THE_END = 625
_REFUSALS = ("Invalid mt19937 state", "invalid state")


class LazySeeder:
    """Seeds the global generators for the samples of one dataset, for as long as it has to.

    `only_reads` says whether the dataset's loads are sure to leave the generators alone, and to
    change nothing. It is called at most once, since it may take a while.
    """

    def __init__(self, seeder: SampleSeeder, only_reads: Callable[[], bool]) -> None:
        self._seeder = seeder
        self._only_reads = only_reads
        self._engine = _torch_engine()
        self._took_s: list[float] = []
        self.is_needed = self._engine is None or seeder.positions is None
        """True, for good, once it is known that every load is to be seeded."""

    @contextlib.contextmanager
    def seeding(self, fetch: Fetch, seeds: Sequence[int]) -> Iterator[Fetch]:
        """Yields a `fetch` that sees to the seeding. Call it once for each seed, in order."""
        is_watched = len(self._took_s) >= TIMED_LOADS
        if self.is_needed or not is_watched or len(seeds) < _FEWEST_UNSEEDED:
            turns = self._seeder.each(seeds)
            load = fetch if self.is_needed or is_watched else functools.partial(self._watch, fetch)

            def seeded(sample_id: int, index: int, seed: int) -> Any:
                next(turns)
                return load(sample_id, index, seed)

            yield seeded
            return
        try:
            yield self._unseeded(fetch)
        finally:
            self._seeder.seed(seeds[-1])  # Other code may want to save and restore the states.

    def _watch(self, fetch: Fetch, sample_id: int, index: int, seed: int) -> Any:
        """Does a load that has been seeded, and notes whether it needed that."""
        reads, started_s = entropy.state_reads, time.perf_counter()
        try:
            return fetch(sample_id, index, seed)
        finally:
            self._took_s.append(time.perf_counter() - started_s)
            self.is_needed |= entropy.state_reads != reads or self._has_moved(seed)
            if len(self._took_s) == TIMED_LOADS and not self.is_needed:
                is_slow = statistics.median(self._took_s) > _QUICK_S
                self.is_needed = is_slow or not self._only_reads()

    def _has_moved(self, seed: int) -> bool:
        """Returns whether a generator has been drawn from, or seeded anew, since this seed."""
        engine, positions = self._engine, self._seeder.positions
        if engine is None or positions is None or any(each[0] for each in positions):
            return True
        own_seed, _, _, drawn, _ = _ENGINE.unpack(engine)
        return bool(drawn or own_seed != seed)

    def _unseeded(self, fetch: Fetch) -> Fetch:
        """Puts the generators in their unseeded states, and returns a `fetch` that checks them."""
        seeder, engine, positions = self._seeder, self._engine, self._seeder.positions
        if engine is None or positions is None:
            self.is_needed = True
            return functools.partial(self._alone, fetch)
        _count_torch_reads()
        python_position, numpy_position = positions
        torch_seed, torch_words = engine.cast("Q"), engine.cast("I")
        seeder.seed(0)  # It also drops any spare normal variate, which is drawn without a trace.
        python_position[0], engine[_SEEDED_BYTE] = _PAST_THE_END, 0
        numpy, reads = get_bit_generator(), entropy.state_reads

        def is_untouched() -> bool:
            return not (
                torch_words[_NEXT]
                or engine[_SEEDED_BYTE]
                or numpy_position[0]
                or python_position[0] != _PAST_THE_END
                or entropy.state_reads != reads
                or get_bit_generator() is not numpy
            )

        def unseeded(sample_id: int, index: int, seed: int) -> Any:
            if self.is_needed:
                return self._alone(fetch, sample_id, index, seed)
            torch_seed[0], entropy.place = seed, (seed,)
            try:
                sample = fetch(sample_id, index, seed)
            except (Exception, SystemExit) as error:
                if is_untouched() and str(error) not in _REFUSALS:
                    raise
            else:
                if is_untouched():
                    return sample
            self.is_needed = True
            return self._alone(fetch, sample_id, index, seed)

        return unseeded

    def _alone(self, fetch: Fetch, sample_id: int, index: int, seed: int) -> Any:
        self._seeder.seed(seed)
        return fetch(sample_id, index, seed)


@functools.cache
def _torch_engine() -> memoryview | None:
    """Returns the head of torch's default generator, or None if it is not laid out as expected."""
    generator, known = torch.default_generator, 0x0123456789ABCDEF
    state, address = generator.get_state(), generator._cdata  # type: ignore[attr-defined]
    memory = memoryview((ctypes.c_ubyte * _ENGINE_WITHIN_BYTES).from_address(address)).cast("B")
    generator.manual_seed(known)
    try:
        for start in range(0, len(memory) - _ENGINE.size, 8):
            if _ENGINE.unpack_from(memory, start) == (known, 1, 1, 0, known & 0xFFFFFFFF):
                return memory[start : start + _ENGINE.size]
        return None
    finally:
        generator.set_state(state)


@functools.cache
def _count_torch_reads() -> None:
    """Adds torch's functions to those that are counted, only in a process that loads samples."""
    count_state_reads(((torch, "get_rng_state"), (torch.random, "get_rng_state")))
