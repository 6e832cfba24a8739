"""A job with dropout and random samples. `STEP:PLACE:KIND` arguments plant a fault, once each."""

import os
import random
import sys

import faults
import numpy as np
import torch

import tenure

BATCH, STEPS = 8, 40
PLANTED = [argument for argument in sys.argv[1:] if argument.count(":") == 2]
OFFSETS = torch.randn(100, 4) + np.random.rand() + random.random()  # Drawn on import, unseeded.


def reach(step, place):
    for planted in PLANTED:
        if planted.startswith(f"{step}:{place}:"):
            kind = planted.rpartition(":")[2]
            if kind == "gate":
                faults.gate(step)
            elif faults.first_time(planted):
                faults.inflict(kind)


class Noisy:
    def __len__(self):
        return len(OFFSETS)

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.rand() + random.random() + hash("salt") % 7
        faults.note("loads", index, noise[0].item(), os.getpid())
        return OFFSETS[index] + noise / 10, index % 3


class Tripwire:
    """Kept last, so that it goes off after the other objects have been read or restored."""

    step = 0

    def state_dict(self):
        reach(self.step, "snapshot")
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]
        reach(self.step, "restore")


def tear_snapshots(tripwire):
    """Lets a fault fire when half of a snapshot's tensors are in the buffer."""
    from tenure.state import snapshot

    copy = snapshot.copy

    def in_halves(targets, sources, **options):
        half = len(targets) // 2
        copy(targets[:half], sources[:half], **options)
        reach(tripwire.step, "copy")
        copy(targets[half:], sources[half:], **options)

    snapshot.copy = in_halves


def train(run):
    layers = torch.nn.Linear(4, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.3)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.8)
    tripwire = Tripwire()
    run.keep(model=model, optimizer=optimizer, schedule=schedule, tripwire=tripwire)
    tear_snapshots(tripwire)
    reach(0, "setup")
    for step in run.steps():
        reach(step.number, "begin")
        for number, (x, y) in enumerate(step.microbatches()):
            faults.note("batches", step.number, number, x.sum().item())
            loss = torch.nn.functional.cross_entropy(model(x.mul_(random.random())), y)
            step.backward(loss)
            run.log(loss=loss)
            reach(step.number, "backward")
        optimizer.step()
        reach(step.number, "update")
        optimizer.zero_grad()
        schedule.step()
        tripwire.step = step.number
    reach(STEPS, "after")


job = tenure.Job(
    train=train,
    data=Noisy(),
    batch_size=BATCH,
    drop_last=True,
    microbatch=4,
    steps=STEPS,
    workers=2,
    slots=6 * BATCH,
    policy=tenure.Policy(step_timeout=1.5 if "--impatient" in sys.argv else None, snapshot_every=1),
)
