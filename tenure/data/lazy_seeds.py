"""Leaves the global generators unseeded for a quick dataset that does not use them.

Seeding takes as long as the quickest loads do. So a dataset's first loads are seeded, timed and
watched. If they are quick, none has used a generator, and the dataset's source shows that its loads
only read, the later ones run unseeded, and many at a time.

It is the source that makes this safe. No check of the generators could see a load copy their state,
and a load that had cached a wrong draw would return it again. But other code in the worker, such as
a sampler, may change the dataset after its source was read. So an unseeded generator is put in a
state that no draw and no seeding leaves it in. If loads use it after all, that is noticed before
their samples are used, and they are done again with their seeds. All later loads are then seeded.

Invariant: loads are repeated only if one of them has raised, or the dataset has changed since its
source was read.
"""

import ctypes
import functools
import itertools
import statistics
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from numpy.random.mtrand import get_bit_generator

from tenure.data.entropy import count_state_reads, entropy
from tenure.data.sample_seeds import SampleSeeder
from tenure.data.source import Fetch

TIMED_LOADS = 256
_QUICK_S = 50e-6  # Beside a slower load, seeding does not count.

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

    @property
    def may_skip(self) -> bool:
        """Whether the first loads have shown that later ones need no seeds."""
        return len(self._took_s) >= TIMED_LOADS and not self.is_needed

    def seeded(self, fetch: Fetch, seeds: Sequence[int]) -> Fetch:
        """Returns a `fetch` that sees to the seeding. Call it once for each seed, in order."""
        turns, is_judged = self._seeder.each(seeds), self.is_needed or self.may_skip
        load = fetch if is_judged else functools.partial(self._watch, fetch)

        def seed_and_load(sample_id: int, index: int, seed: int) -> Any:
            next(turns)
            return load(sample_id, index, seed)

        return seed_and_load

    def unseeded(self, dataset: Any, pieces: Iterable[Iterable[int]]) -> Iterator[list[Any]]:
        """Yields the samples at each piece's indices, for as long as they can do without seeds.

        It ends before a piece in which a load raises, so that loading one by one can name that.
        """
        if not self.may_skip or (is_untouched := self._unseed()) is None:
            return
        try:
            for indices in pieces:
                try:
                    samples = [dataset[index] for index in indices]
                except (Exception, SystemExit) as error:
                    self.is_needed = str(error) in _REFUSALS or not is_untouched()
                    return
                if not is_untouched():
                    self.is_needed = True
                    return
                yield samples
        finally:
            self._seeder.seed(0)  # Other code may want to save and restore the states.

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

    def _unseed(self) -> Callable[[], bool] | None:
        """Puts the generators in their unseeded states, and returns the check that they still are.

        It returns None if they cannot be watched any more.
        """
        engine, positions = self._engine, self._seeder.positions
        if engine is None or positions is None:
            self.is_needed = True
            return None
        _count_torch_reads()
        python_position, numpy_position = positions
        torch_words = engine.cast("I")
        self._seeder.seed(0)  # It drops any spare normal variate, which is drawn without a trace.
        python_position[0], engine[_SEEDED_BYTE] = _PAST_THE_END, 0
        numpy, counts = get_bit_generator(), (entropy.state_reads, entropy.draws)

        def is_untouched() -> bool:
            return not (
                torch_words[_NEXT]
                or engine[_SEEDED_BYTE]
                or numpy_position[0]
                or python_position[0] != _PAST_THE_END
                or (entropy.state_reads, entropy.draws) != counts
                or get_bit_generator() is not numpy
            )

        return is_untouched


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
    count_state_reads(itertools.product((torch, torch.random), ("get_rng_state", "initial_seed")))
