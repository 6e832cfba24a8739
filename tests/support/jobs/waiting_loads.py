"""Loads that wait. Late ones do what threads must not, as `-- draw`, `write` or `change` says.

Their source shows that, so they would get no threads. To reach the checks that follow each call,
the worker is made to read the source of the early loads instead.
"""

import os
import random
import sys
import time
from pathlib import Path

import psutil
import torch

import tenure
from tenure.actors.worker import read_only, threads

HABIT, LATE = sys.argv[1], range(1500, 1504)
LAB = Path(os.environ["LAB"])


def through(buffer, index):
    """Threads would overwrite each other's values."""
    buffer[0] = index
    time.sleep(0.01)
    return float(buffer[0])


class Early:
    def __getitem__(self, index):
        time.sleep(0.002)
        return 0.0


threads.only_reads = lambda dataset: read_only.only_reads(Early())


class Waiting(Early):
    def __init__(self):
        self.buffer = [0]

    def __getitem__(self, index):
        if index not in LATE:
            return super().__getitem__(index)
        if HABIT == "draw":
            return random.random()
        if HABIT == "change":
            return through(self.buffer, index)
        path = LAB / f"scratch-{os.getpid()}"
        path.write_text(str(index))
        time.sleep(0.01)
        return float(path.read_text())


def train(run):
    for step in run.steps():
        for batch in step.microbatches():
            run.log(total=batch.sum().item())
        if step.number == 300:
            actors = tenure.connect(LAB / "run").status()["actors"]
            assert "collator" not in [each["role"] for each in actors], "a cheap collate needs none"
            pids = [each["pid"] for each in actors if each["role"] == "loader" and each["pid"]]
            print("threads", max(psutil.Process(pid).num_threads() for pid in pids))


job = tenure.Job(
    train=train, data=Waiting(), collate=torch.tensor, batch_size=4, shuffle=False, steps=380
)
