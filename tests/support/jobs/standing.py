"""A loop that changes all that a rehearsal could leave behind. It waits for the test at step 7.

Each word of the arguments turns on one quirk. Every step is noted with its process.
"""

import itertools
import os
import socket
import sys

import faults
import torch
import torch.distributed.fsdp
from torch import nn

import tenure

RATE = 0.05
EXTRA = False


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)
        )
        self.recent, self.is_odd, self.calls = [], False, torch.zeros(())

    def forward(self, x):
        return self.layers(x) * (1 + self.is_odd + len(self.recent) + self.calls / 9)


class Log:
    """Its loading adds to what it has."""

    def __init__(self):
        self.steps = []

    def state_dict(self):
        return {"steps": list(self.steps)}

    def load_state_dict(self, state):
        self.steps = self.steps + state["steps"]


def train(run):
    model, log = Net().to(run.device), Log()
    if "sharded" in sys.argv:
        torch.distributed.fsdp.fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    extra = torch.zeros(()) if EXTRA else None
    run.keep(model=model, optimizer=optimizer, schedule=schedule, log=log, extra=extra)
    net, _ballast = run.parallel(model), torch.ones(1 << 28) if "large" in sys.argv else None
    net = torch.compile(net) if "compiled" in sys.argv else net
    if "reading" in sys.argv and run.rank == 0:
        run.state.setdefault("seen", 0)
    if (
        "once" in sys.argv
        and not faults.first_time(f"set-up-{run.rank}")
        and not faults.exists("killed")
    ):
        raise RuntimeError("the port is in use")
    counter = itertools.count()
    faults.note("set-ups", os.getpid())
    double = torch.compile(lambda x: 2 * x, backend=noting) if "varying" in sys.argv else None
    for step in run.steps():
        if "drawing" in sys.argv:
            next(counter)
        is_rehearsal = step.replayed and step.number == 1
        if is_rehearsal and "breaking" in sys.argv:
            break
        if "sending" in sys.argv:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(str(step.number).encode(), "reports")
            if step.number == 2:
                faults.gate("early")
        if double:
            double(torch.ones(4 if step.number < 8 else 5))
            if step.number == 9:
                faults.gate("late")
        print("step", step.number)
        for x in step.microbatches():
            step.backward(loss := (net(x) - x.sum(1, keepdim=True)).square().mean())
            run.log(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if "compiled" not in sys.argv:
            change(model, step.number)
        log.steps.append(step.number)
        run.state["seen"] = run.state.get("seen", 0) + 1
        run.log(seen=run.state["seen"], steps=len(log.steps), extra=extra.add_(1) if EXTRA else 0)
        if step.number == 1:
            run.save("first")
        faults.note("steps", os.getpid(), step.number, step.replayed)
        if step.number == 7 and "calm" not in sys.argv:
            faults.gate("step")
            if "hungry" in sys.argv and faults.first_time("memory"):
                torch.empty(1 << 60, dtype=torch.uint8)
    faults.note("ended", os.getpid())
    faults.note("priority", os.sched_getscheduler(0), os.nice(0))


def noting(graph, inputs):
    """A backend that notes whether it is asked for a kernel for any shape."""
    faults.note("general", os.getpid(), isinstance(inputs[0], torch.SymInt))
    return graph


def change(model, step):
    """After an even step all is as constructed, so a snapshot of step 6 has no word of it."""
    model.is_odd = step % 2 == 1
    model.recent[:] = [step] * model.is_odd
    model.calls += 1
    model.layers[2].train(not model.is_odd)


job = tenure.Job(
    train=train,
    data=torch.randn(64, 4),
    batch_size=16,
    microbatch=4,
    steps=10**6 if "endless" in sys.argv else 12,
    workers=1,
    policy=tenure.Policy(snapshot_every=1, retries=1),
)
