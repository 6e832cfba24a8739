"""The job that wrote `fixtures/version-1.pt`. Neither may ever change."""

import numpy as np
import torch

import tenure


def train(run):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    noise = np.random.RandomState(0)  # Its state holds an array, which is stored as a pickle.
    run.keep(model=model, optimizer=optimizer, scheduler=scheduler, noise=noise)
    for step in run.steps():
        for x in step.microbatches():
            step.backward((model(x) - noise.rand()).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        run.state.setdefault("steps", []).append(step.number)


job = tenure.Job(train=train, data=torch.arange(8.0)[:, None] / 8, batch_size=2, steps=3, workers=1)
