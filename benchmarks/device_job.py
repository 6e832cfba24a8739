"""This job has what the GPU report measures inside a run.

    tenure start device_job.py -- snapshot MB | rnn | feed
    python device_job.py feed

The second form is the peer for feeding: a `DataLoader` with pinned memory.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import nn
from workloads import WORKERS, Images, samples_per_s

import tenure

MODE = sys.argv[1]
_STEPS = 24


def _wait(device: torch.device) -> float:
    """Waits for the device to finish its work, and returns the time."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _step_s(run: tenure.Run, update: Callable[[], None]) -> tuple[float, float]:
    """Returns the update's median time under Tenure, and then in a bare loop."""

    def median_s(steps: Iterator[object]) -> float:
        times_s = []
        for _ in steps:
            update()
            times_s.append(_wait(run.device))
        return statistics.median(b - a for a, b in pairwise(times_s[4:]))

    return median_s(run.steps()), median_s(iter(range(_STEPS)))


def snapshot(run: tenure.Run) -> None:
    """A snapshot follows every step. The state is three times the weights."""
    width = int((int(sys.argv[2]) * 1e6 / 12 / 8) ** 0.5)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(8))).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    inputs = torch.randn(4096 if run.device.type == "cuda" else 64, width, device=run.device)
    run.keep(model=model, optimizer=optimizer)

    def update() -> None:
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    print("result", *_step_s(run, update))


def rnn(run: tenure.Run) -> None:
    """Seeding makes cuDNN build an RNN's dropout state again, which a bare loop does once."""
    model = nn.LSTM(128, 128, 2, dropout=0.2).to(run.device)
    inputs = torch.randn(32, 16, 128, device=run.device)
    print("result", *_step_s(run, lambda: model(inputs)[0].sum().backward()))


def feed(run: tenure.Run) -> None:
    def arrived() -> Iterator[object]:
        for step in run.steps():
            for batch in step.microbatches():
                _wait(run.device)
                yield batch

    print("result", samples_per_s(arrived(), Images))


def pinned_loader() -> Iterator[list[torch.Tensor]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    options = {"num_workers": WORKERS, "pin_memory": device.type == "cuda"}
    for batch in torch.utils.data.DataLoader(Images(), Images.batch_size, shuffle=True, **options):
        moved = [field.to(device, non_blocking=True) for field in batch]
        _wait(device)
        yield moved


job = tenure.Job(
    train={"snapshot": snapshot, "rnn": rnn, "feed": feed}[MODE],
    data=Images if MODE == "feed" else range(1 << 20),
    batch_size=Images.batch_size,
    steps=10**9 if MODE == "feed" else _STEPS,
    workers=WORKERS,
    policy=tenure.Policy(snapshot_every=1 if MODE == "snapshot" else None),
)

if __name__ == "__main__":
    print("result", samples_per_s(pinned_loader(), Images), flush=True)
