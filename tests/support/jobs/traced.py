"""A small job that notes each step's weights. Its arguments are `NAME=VALUE`."""

import os
import sys
import time

import faults
import torch

import tenure

OPTIONS = {"pace": 0, "rate": 0.001, "stop": 0, "break": 0, "gate": 0, "steps": 40}
OPTIONS |= {name: float(value) for name, _, value in (each.partition("=") for each in sys.argv[1:])}


def data():
    x = torch.randn(1000, 8)
    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))


def train(run):
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), OPTIONS["rate"], momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    run.keep(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in run.steps():
        if step.number == OPTIONS["gate"]:
            faults.gate(step.number)
        for x, y in step.microbatches():
            step.backward(loss := torch.nn.functional.mse_loss(model(x), y))
            run.log(
                loss=loss,
                rate=OPTIONS["rate"],
                huge=float(os.environ.get("HUGE", 0)) * (-1) ** step.number,
            )
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if run.rank == 0:
            faults.note("trace", step.number, model.weight.sum().item().hex())
        time.sleep(OPTIONS["pace"])
        if step.number == OPTIONS["stop"]:
            run.stop()
        if step.number == OPTIONS["break"]:
            break


job = tenure.Job(train=train, data=data, batch_size=8, steps=int(OPTIONS["steps"]), workers=1)
