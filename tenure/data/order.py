"""A shuffle that is computed and never stored, so a billion indices cost no more than ten.

Any worker can thus find the index at any point of any epoch. Short datasets are shuffled by sorting
random keys, and long ones by a Feistel network. Stored runs keep their order only while both stay
as they are.
"""

import functools

import numpy as np

from tenure.data.seeds import Words, derive, scramble

_SORTED_UP_TO = 1 << 12  # A Feistel network on very few bits reaches very few permutations.
_ROUNDS = 6


def permute(places: Words, length: int, key: int) -> Words:
    """Returns where the permutation of `range(length)` that `key` picks sends each of `places`."""
    if length <= _SORTED_UP_TO:
        return _by_sorting(length, key)[places]
    bits = (length - 1).bit_length()
    keys = [derive(key, number) for number in range(_ROUNDS)]
    indices = _feistel(places, bits, keys)
    # The network permutes a power of two. Following a cycle brings each index back into range.
    while (outside := np.flatnonzero(indices >= length)).size:
        indices[outside] = _feistel(indices[outside], bits, keys)
    return indices


@functools.lru_cache(maxsize=16)
def _by_sorting(length: int, key: int) -> Words:
    draws = scramble(np.arange(length, dtype=np.uint64), key)
    return np.argsort(draws, kind="stable").astype(np.uint64)


def _feistel(words: Words, bits: int, keys: list[int]) -> Words:
    """Permutes the numbers of `bits` bits. Each round mixes one half into the other, and swaps."""
    low_bits, high_bits = bits // 2, bits - bits // 2
    for key in keys:
        low, high = words & np.uint64((1 << low_bits) - 1), words >> np.uint64(low_bits)
        mixed = high ^ (scramble(low, key) >> np.uint64(64 - high_bits))
        words = np.bitwise_or(low << np.uint64(high_bits), mixed)
        low_bits, high_bits = high_bits, low_bits
    return words
