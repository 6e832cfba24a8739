"""Snapshots that overlap the next forward pass: on a GPU, and on a mock whose copies come late."""

import contextlib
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
        assert loop.snapshotter.timing.asked == (step == 1)
    assert [message.is_torn for message in loop.published] == [True, False]
    assert same_bits(saved, expected)
