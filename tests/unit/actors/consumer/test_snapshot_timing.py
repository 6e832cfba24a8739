"""Optional snapshots are taken where they are worth their time."""

import math
import time
from types import SimpleNamespace

import pytest

import tenure
from tenure.actors.consumer.protocol import SpareBuffer
from tenure.actors.consumer.snapshot_timing import SnapshotTiming
from tenure.job.schedule import Position

SPARE = SpareBuffer({}, ())


@pytest.fixture
def timing():
    attempt = SimpleNamespace(start=Position(), highest_step=0, until=None)
    return SnapshotTiming(
        SimpleNamespace(
            attempt=attempt, retained_steps=4, step_bytes=0, audit=None, policy=tenure.Policy()
        )
    )


def test_a_short_replay_takes_no_optional_snapshot(timing):
    timing._assignment.attempt.highest_step = 2
    timing._taken_s = time.perf_counter()
    assert [timing.is_affordable(step, SPARE) for step in (1, 2, 3)] == [False, False, True]
    timing._taken_s -= 60
    assert timing.is_affordable(1, SPARE)


@pytest.mark.parametrize("cost_s", [0.001, 60.0])
def test_full_slots_are_freed_by_a_snapshot_only_if_that_is_cheap(timing, cost_s):
    timing.on_taken(Position(1), time.perf_counter(), late_bytes=0)
    timing._costs_s.extend([cost_s] * 3)
    assert not timing.is_affordable(4, None)
    assert timing.is_affordable(5, None) == (cost_s < 1)
    assert [step for step in range(2, 12) if timing.let_go(step)] == [5, 9]


def test_a_loop_that_waits_for_large_samples_takes_up_new_slots_gradually(timing):
    timing._assignment.retained_steps, timing._assignment.step_bytes = 64, 1 << 25
    timing._taken_s = math.inf  # The usual share of the time never allows a snapshot.

    def gap_after(last, waited_s):
        timing.last, timing.waited_s = Position(last), waited_s
        return next(gap for gap in range(1, 65) if timing.is_affordable(last + gap, SPARE))

    assert [gap_after(0, 1.0), gap_after(320, 1.0), gap_after(0, 0.0)] == [2, 6, 64]
