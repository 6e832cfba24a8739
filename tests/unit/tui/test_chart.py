"""A chart fits its space, its labels differ, and its curves can be told apart without colour."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tenure.tui.axes import step_labels
from tenure.tui.chart import Chart, Series, legend


def drawn(*curves, size=(60, 12), **options):
    chart = Chart([Series("", points) for points in curves], **options)
    return [line.plain for line in chart.draw(*size)]


def labels(lines):
    return [line.split()[0] for line in lines[:-1] if line[:14].strip()[:1] in set("-0123456789")]


@settings(max_examples=50, deadline=None)
@given(
    values=st.lists(st.floats(), min_size=1, max_size=5),
    first=st.integers(0, 10**12),
    stride=st.integers(1, 10**7),
    size=st.tuples(st.integers(0, 120), st.integers(4, 30)),
    is_log=st.booleans(),
)
@example([2.302585, 2.302586], 10**9, 1, (38, 20), False)
@example([2.302585, 2.302586], 10**9, 1, (38, 20), True)
@example([5e-324, 1.7e308, -1.7e308], 0, 1, (38, 20), True)
def test_any_curve_fits_and_no_label_is_repeated(values, first, stride, size, is_log):
    points = [(first + at * stride, value) for at, value in enumerate(values)]
    lines = drawn(points, size=size, is_log=is_log)
    assert len(lines) in (0, size[1])
    assert all(len(line) <= size[0] for line in lines)
    for axis in (labels(lines), lines[-1].split() if lines else []):
        assert len(set(axis)) == len(axis)


@pytest.mark.parametrize(
    ("ends", "is_log", "expected"),
    [
        ((2.5, 0.1), False, ["2.50", "1.70", "0.90", "0.10"]),
        ((2.30259, 2.30256), False, ["2.302590", "2.302580", "2.302570", "2.302560"]),
        ((3e-4, 0), False, ["3e-4", "2e-4", "1e-4", "0"]),
        ((45_000, 0), False, ["45k", "30k", "15k", "0"]),
        ((10, 1e-5), True, ["10", "0.1", "1e-3", "1e-5"]),
        ((0.5, 0.5), False, ["0.5"]),
    ],
)
def test_the_values_have_the_digits_that_tell_them_apart(ends, is_log, expected):
    found = labels(drawn(list(enumerate(ends)), size=(60, 11), is_log=is_log))
    assert found == expected


def test_the_steps_are_round_or_else_whole():
    assert step_labels(1, 100_000, 50).split() == ["20k", "40k", "60k", "80k", "100k"]
    assert step_labels(10**9, 10**9 + 8, 32).split() == ["1,000,000,000", "1,000,000,008"]
    assert step_labels(-119, 0, 32, "s").split() == ["-100s", "-50s", "0s"]


def test_each_curve_wears_the_symbol_of_its_legend_even_where_they_are_equal():
    falling = [(step, math.exp(-step / 30)) for step in range(100)]
    lines = drawn(falling, falling, [], [(0, 2.0), (99, 2.0)])
    assert set(lines[0]) >= {"+"} and not set(lines[0]) & set("●◇")
    assert set("".join(lines[1:])) & set("●◇■+") == set("●◇")
    names = ["base", "[red]\x1b", "empty", "high"]
    assert [line.plain for line in legend(names, 20)] == ["● base   ◇ [red]␛", "■ empty   + high"]


def test_a_spike_reaches_the_top_in_its_own_column():
    top = drawn([(step, 9.0 if step == 500 else 1.0) for step in range(1001)], size=(46, 8))[0]
    assert [at for at, glyph in enumerate(top) if glyph > "⠀"] == [5 + 20]
