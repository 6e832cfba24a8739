"""Autocast and a GradScaler whose third update overflows. `faulty` adds kills around it."""

import sys

import faults
import torch
from recording import record
from torch import nn

import tenure


def train(run):
    torch.use_deterministic_algorithms(True)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)).to(run.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=1024, growth_interval=3)
    run.keep(model=model, optimizer=optimizer, scaler=scaler)
    net, last = run.parallel(model), run.rank == run.ranks - 1
    for step in run.steps():
        before = model[0].weight.clone()
        for at, x in enumerate(step.microbatches()):
            with torch.autocast(run.device.type, torch.float16):
                loss = net(x).float().square().mean()
            if step.number == 3 and last and not at:
                loss = loss * 1e30
            step.backward(loss, weight=50_000 * len(x), scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if "faulty" in sys.argv and last and step.number > 2 and faults.first_time(step.number):
            faults.inflict("kill")
        changed = not torch.equal(before, model[0].weight)
        run.log(scale=scaler.get_scale(), changed=changed)
    record(run, "devices", device=str(x.device))


job = tenure.Job(
    train=train,
    data=torch.linspace(-1, 1, 160).view(40, 4),
    batch_size=10,
    microbatch=2,
    steps=7,
    workers=1,
)
