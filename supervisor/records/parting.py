"""This module finds the first step at which runs have logged different values under one name.

Runs may have millions of rows, and a fork's are the same as its first run's for long. So the bytes
that all the files begin with are only compared, and of the rest just one number in each row is
read. The memory is that of one block for each file.
"""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import attrs

from tenure.supervisor.records.metrics import PHASES, Place

_BLOCK_BYTES = 1 << 18
_PHASE_NUMBERS = {phase.encode(): number for number, phase in enumerate(PHASES)}


@attrs.frozen
class Parting:
    """Where two curves part. Steps at which only one of them has a value are passed over."""

    step: int | None = None
    """The first step with two different values, or None if there is none."""
    values: tuple[float | None, float | None] | None = None
    """The two values there. None stands for a number that was not finite."""
    equal_until: int | None = None
    """The last step before that with two equal values, or None if there is none."""


def find_parting(left: Path, right: Path, name: str) -> Parting:
    """Compares the values of one name in two `metrics.jsonl` files, bit for bit."""
    if not (left.exists() and right.exists()):
        return Parting()
    pattern = re.compile(
        rb'\{"step": (\d+), "phase": "(%b)".*?, %b: ([^,}\n]+)[,}]'
        % (b"|".join(_PHASE_NUMBERS), re.escape(json.dumps(name).encode()))
    )
    with open(left, "rb") as one, open(right, "rb") as other:
        start = _start_of_comparison((one, other), pattern)
        ours, theirs = (_values(file, start, pattern) for file in (one, other))
        equal_until = None
        with contextlib.suppress(StopIteration):
            (place, text), (their_place, their_text) = next(ours), next(theirs)
            while True:
                if place == their_place:
                    if text != their_text and _number(text) != _number(their_text):
                        return Parting(place[0], (_number(text), _number(their_text)), equal_until)
                    equal_until = place[0]
                if place <= their_place:
                    place, text = next(ours)
                else:
                    their_place, their_text = next(theirs)
    return Parting(equal_until=equal_until)


def _start_of_comparison(files: Sequence[BinaryIO], pattern: re.Pattern[bytes]) -> int:
    """Returns the offset of the last block that has the name, among those that the files share."""
    start = offset = 0
    for ours, theirs in zip(*map(_blocks, files), strict=False):
        if ours != theirs:
            break
        if pattern.search(ours):
            start = offset
        offset += len(ours)
    return start


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    """Yields the rest of a file in pieces that end where a line does."""
    while block := file.read(_BLOCK_BYTES):
        yield block + file.readline()


def _values(
    file: BinaryIO, start: int, pattern: re.Pattern[bytes]
) -> Iterator[tuple[Place, bytes]]:
    file.seek(start)
    for step, phase, text in itertools.chain.from_iterable(map(pattern.findall, _blocks(file))):
        yield (int(step), _PHASE_NUMBERS[phase]), text


def _number(text: bytes) -> float | None:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    return None
