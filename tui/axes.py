"""This module chooses the labels of a chart's two axes.

No two labels of an axis are the same, however flat the curve or large the steps. A label has as
many digits as it takes to tell it from its neighbours, and no more.
"""

import itertools
import math
from collections.abc import Sequence

_UNITS = ((1e9, "G"), (1e6, "M"), (1e3, "k"))
_LEAST_COLUMNS_APART = 7
_MOST_STEP_LABELS = 8


def value_labels(values: Sequence[float], is_log: bool) -> list[str]:
    """Formats the values of the vertical axis, which are distinct and in order."""
    if len(values) == 1:
        return [_short(float(f"{values[0]:.6g}"))]
    gaps = [abs(a - b) for a, b in itertools.pairwise(values)]
    if is_log:  # Each label is as exact as its nearer neighbour requires.
        nearest = map(min, [gaps[0], *gaps], [*gaps, gaps[-1]])
        places = [_decimals(min(gap, value)) for gap, value in zip(nearest, values, strict=True)]
        return [_short(round(value, at)) for value, at in zip(values, places, strict=True)]
    decimals = _decimals(min(gaps))
    rounded = [round(value, decimals) + 0.0 for value in values]  # Adding 0 drops the sign of -0.
    if 1e-2 <= max(map(abs, rounded)) < 1e4:
        return [f"{value:.{max(decimals, 0)}f}" for value in rounded]
    return list(map(_short, rounded))


def step_labels(first: float, last: float, columns: int, unit: str = "") -> str:
    """Returns the horizontal axis as a line of at most `columns`, with labels at round steps."""
    first, last = round(first), round(last)
    apart = max(_LEAST_COLUMNS_APART, columns / _MOST_STEP_LABELS)
    for interval in (factor * 10**power for power in itertools.count() for factor in (1, 2, 5)):
        if interval * columns < apart * (last - first):
            continue
        steps = range(-(-first // interval) * interval, last + 1, interval)
        if len(steps) < 2:
            break
        if text := _spread(steps, first, last, columns, unit):
            return text
    ends = sorted({first, last})
    return _spread(ends, first, last, columns, unit) or _spread([last], first, last, columns, unit)


def _spread(steps: Sequence[int], first: int, last: int, columns: int, unit: str) -> str:
    """Centres each label under its step. Returns "" if the labels would touch or not fit."""
    labels = list(map(_short, steps))
    if max(map(len, labels)) > len("12.5k"):
        labels = [f"{step:,}" for step in steps]
    text = ""
    for step, label in zip(steps, (each + unit for each in labels), strict=True):
        column = (step - first) * (columns - 1) // (last - first or 1)
        start = min(max(column - len(label) // 2, 0), columns - len(label))
        if start < (len(text) + 2 if text else 0):
            return ""
        text = text.ljust(start) + label
    return text


def _decimals(gap: float) -> int:
    """Returns the decimal place of a gap's second digit, which is negative from 100 on."""
    return 1 - math.floor(math.log10(gap) + 1e-3)  # A gap of 0.0999… is one of 0.1.


def _short(value: float) -> str:
    """Writes all the digits of a rounded number in few characters, such as `12.5k` or `3e-4`."""
    if 1e4 <= abs(value) < 1e12:
        size, unit = next(each for each in _UNITS if abs(value) >= each[0])
        return f"{value / size:.13g}{unit}"
    if not value or 1e-2 <= abs(value) < 1e4:
        return f"{value:.13g}"
    digits, _, exponent = f"{value:.12e}".partition("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
