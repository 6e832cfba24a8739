"""A rank that is steadily slower is named, from the ranks' stopwatches and votes, and no other."""

import random
from types import SimpleNamespace

import pytest
import torch
from devices import need_gpus

from tenure.actors.coordinator.protocol import Finished
from tenure.actors.coordinator.votes import combined
from tenure.loop import stopwatch
from tenure.supervisor.records.slow_rank import SlowRankWatch

LOSS = torch.zeros(())


def named(monkeypatch, ranks, before=None, after=None, snapshot_s=0.0, noise=0.3):
    """Returns the ranks that are ever named in a simulated run under DDP, whose steps take 0.3 s.

    `before` and `after` give a rank's extra seconds in a step, on each side of the backward pass.
    Rank 0 begins each step late by `snapshot_s`.
    """
    clock, draw = SimpleNamespace(now_s=0.0), random.Random(0)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock.now_s))
    watches, watch = [stopwatch.Stopwatch(rank) for rank in range(ranks)], SlowRankWatch()
    found, go_s = set(), 0.0
    for step in range(1, 400):
        arrived, votes = [], []
        for rank, each in enumerate(watches):
            delay_s = snapshot_s if rank == 0 else 0.0
            clock.now_s = go_s + delay_s
            each.begin_step(delay_s)
            clock.now_s += 0.1 * draw.lognormvariate(0, noise) + (
                before(rank, step) if before else 0
            )
            each.before_backward(LOSS)
            arrived.append(clock.now_s)
        for rank, each in enumerate(watches):
            clock.now_s = max(arrived) + 0.2 + (after(rank, step) if after else 0)
            go_s = max(go_s, clock.now_s)
            votes.append(Finished(1, rank, step, False, {}, arrivals=each.end_step(step)))
        vote = combined(votes)
        assert vote == combined([combined(votes[:1]), combined(votes[1:])]), "hosts would differ"
        watch.hear(go_s, vote.arrivals)
        found |= {watch.found.rank} if watch.found else set()
    return found


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_steadily_slow_rank_is_named_though_the_others_wait_in_backward(monkeypatch, ranks, side):
    assert named(monkeypatch, ranks, **{side: lambda rank, step: 0.15 * (rank == 1)}) == {1}


@pytest.mark.parametrize(
    "healthy",
    [
        {"noise": 1.0},
        {"after": lambda rank, step: 2.0 * (rank == 0 and step % 2)},
        {"after": lambda rank, step: 0.02 * (rank == 0)},
        {"before": lambda rank, step: 5.0 * (rank == 1 and step < 10)},
        {"snapshot_s": 0.2},
    ],
    ids=["noise", "saves often", "logs each step", "warms up", "snapshots each step"],
)
def test_a_healthy_run_names_no_rank(monkeypatch, healthy):
    assert named(monkeypatch, 2, **healthy) == set()


@pytest.mark.cuda
def test_on_a_gpu_the_steps_are_timed_by_its_events():
    need_gpus(1)
    watch, loss = stopwatch.Stopwatch(3), torch.zeros((), device="cuda")
    for step in range(1, 45):
        watch.begin_step(0.0)
        watch.before_backward(loss + 1)
        arrivals = watch.end_step(step)
        torch.cuda.synchronize()  # As reading the step's loss would.
    assert isinstance(watch._ended, torch.cuda.Event)
    assert [each.rank for each in arrivals] == [3, 3]
    assert 0 <= arrivals[0].least_us <= arrivals[1].least_us
