"""A loop that changes what it keeps in every way. Its arguments are the steps to die in."""

import sys

import faults
import torch
from torch import nn

import tenure

LOG = open(faults.LAB / "steps.txt", "a")  # noqa: SIM115


def train(run):
    body, drop, head = nn.LazyLinear(8), nn.Dropout(0.0), nn.Linear(8, 1)
    model = nn.Sequential(body, nn.BatchNorm1d(8), drop, head)
    optimizer = torch.optim.AdamW(head.parameters())
    run.keep(model=model, optimizer=optimizer)
    model[1].requires_grad_(False)
    state = run.state
    if not state:
        state["counts"] = torch.zeros(4)
        state.update(head=state["counts"][:2], layer=head, seen=1 << 5000)
    for step in run.steps():
        if step.number == 3:
            model[1].requires_grad_(True).eval()
            optimizer.add_param_group({"params": model[:2].parameters(), "lr": 0.01})
        drop.p += 0.01
        for x in step.microbatches():
            step.backward(model(x).square().mean(), weight=x.abs().sum())
        if str(step.number) in sys.argv and faults.first_time(step.number):
            faults.inflict("kill")
        if step.number % 4 == 0:
            optimizer.step()
            model.zero_grad()
        state["head"] += state["layer"].bias.detach()
        LOG.write(f"{step.number}\n")


policy = tenure.Policy(snapshot_every=1)
job = tenure.Job(
    train=train,
    data=torch.randn(64, 4),
    batch_size=8,
    microbatch=4,
    steps=13,
    workers=1,
    policy=policy,
)
