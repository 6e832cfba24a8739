"""Snapshots that overlap the next forward pass: on a GPU, and on a mock whose copies come late."""

import contextlib
import math
import time
from types import SimpleNamespace

import pytest
import torch

import tenure
from harness import same_bits
from tenure.actors.consumer.protocol import SpareBuffer
from tenure.actors.consumer.snapshotter import Snapshotter
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.job.schedule import Position
from tenure.state import snapshot
from tenure.state.buffers import SnapshotBuffer, SnapshotMemory
from tenure.state.kept import Kept
from tenure.state.pinning import BufferMapping
from tenure.state.reader import Reader


class LateStream:
    """Does its copies only when something waits for them. It is its own event."""

    def __init__(self, device=None):
        self.copies = []

    def synchronize(self):
        while self.copies:
            self.copies.pop()()

    def query(self):
        return not self.copies

    def record_event(self):
        return self

    def wait_event(self, event):
        event.synchronize()

    wait_stream = wait_event


def mock_cuda(monkeypatch):
    streams, copy = [LateStream()], snapshot.copy

    @contextlib.contextmanager
    def use(stream):
        streams.append(stream)
        yield
        streams.pop()

    def enqueue(targets, sources, wait):
        streams[-1].copies.append(lambda: copy(targets, sources))
        streams[0].synchronize()  # The loop's own stream keeps its order with the loop.

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "Stream", LateStream)
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: streams[-1])
    monkeypatch.setattr(snapshot, "copy", enqueue)
    monkeypatch.setattr(BufferMapping, "pin_some", lambda self: None)


class Loop:
    def __init__(self, device):
        layers = torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512)
        self.model = torch.nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.x = torch.randn(4, 512, device=device)
        kept = Kept("generation", torch.device(device), None)
        kept.add("model", self.model)
        kept.add("optimizer", self.optimizer)
        self.published = []
        self.memory = SnapshotMemory.private()
        assignment = SimpleNamespace(
            attempt=SimpleNamespace(start=Position(), highest_step=0, until=None),
            retained_steps=4,
            step_bytes=0,
            audit=None,
            policy=tenure.Policy(),
        )
        self.snapshotter = Snapshotter(assignment, kept, Heartbeat(), self.published.append)
        self.snapshotter.use_gpu()

    def step(self, hooked=True):
        self.model(self.x).sin().mean().backward()
        if hooked:
            self.snapshotter.before_update()
        self.optimizer.step()

    def take(self, step):
        expected = {k: v.to("cpu", copy=True) for k, v in self.model.state_dict().items()}
        self.snapshotter.on_spare(SpareBuffer({0: SnapshotBuffer(0, self.memory)}, (0,)))
        self.snapshotter.take(Position(step))
        return expected

    def saved(self):
        self.snapshotter.settle(wait=True)
        return dict(Reader(self.memory)["state"]["model"])


@pytest.fixture(params=["mock", pytest.param("cuda", marks=pytest.mark.cuda)])
def loop(request, monkeypatch):

    if request.param == "mock":
        mock_cuda(monkeypatch)
    return Loop("cpu" if request.param == "mock" else "cuda")


def test_the_next_step_does_not_show_in_a_snapshot(loop):
    loop.step()
    expected = loop.take(1)
    assert not loop.published
    loop.step()
    assert same_bits(loop.saved(), expected)
    assert [message.position.step for message in loop.published] == [1]


def test_an_update_that_calls_no_hook_is_not_overlapped(loop):
    loop.step(hooked=False)
    expected = loop.take(1)
    loop.step(hooked=False)
    assert same_bits(loop.saved(), expected)


def test_a_snapshot_that_may_be_torn_is_dropped_and_none_overlaps_again(loop):
    for step in (1, 2):
        loop.step()
        expected = loop.take(step)
        momentum = loop.optimizer.state[loop.model[0].weight]["momentum_buffer"]
        torch.autograd.graph.increment_version(momentum)  # As any change in place does.
        saved = loop.saved()
        assert loop.snapshotter.asked == (step == 1)
    assert [message.is_torn for message in loop.published] == [True, False]
    assert same_bits(saved, expected)


def test_a_short_replay_takes_no_optional_snapshot(loop):
    snapshotter = loop.snapshotter
    snapshotter._assignment.attempt.highest_step = 2
    snapshotter.on_spare(SpareBuffer({0: SnapshotBuffer(0, loop.memory)}, (0,)))
    snapshotter._taken_s = time.perf_counter()
    assert [snapshotter.is_affordable(step) for step in (1, 2, 3)] == [False, False, True]
    snapshotter._taken_s -= 60
    assert snapshotter.is_affordable(1)


@pytest.mark.parametrize("cost_s", [0.001, 60.0])
def test_full_slots_are_freed_by_a_snapshot_only_if_that_is_cheap(loop, cost_s):
    snapshotter = loop.snapshotter
    loop.take(1)
    loop.saved()
    snapshotter._costs_s.extend([cost_s] * 3)
    assert not snapshotter.is_affordable(4)
    assert snapshotter.is_affordable(5) == (cost_s < 1)
    assert [step for step in range(2, 12) if snapshotter.let_go(step)] == [5, 9]


def test_a_loop_that_waits_for_large_samples_takes_up_new_slots_gradually(loop):
    snapshotter = loop.snapshotter
    snapshotter._assignment.retained_steps, snapshotter._assignment.step_bytes = 64, 1 << 25
    snapshotter._taken_s = math.inf  # The usual share of the time never allows a snapshot.
    snapshotter.on_spare(SpareBuffer({0: SnapshotBuffer(0, loop.memory)}, (0,)))

    def gap_after(last, waited_s):
        snapshotter.last, snapshotter.waited_s = Position(last), waited_s
        return next(gap for gap in range(1, 65) if snapshotter.is_affordable(last + gap))

    assert [gap_after(0, 1.0), gap_after(320, 1.0), gap_after(0, 0.0)] == [2, 6, 64]
