"""The job of `fixtures/released-run`, which version 0.1.0 stopped in its third epoch.

Neither may ever change. Its arithmetic is exact or correctly rounded, so any CPU gives its bits.
"""

import os
import random
import signal
import sys
import time

import numpy as np
import torch

import tenure

SAMPLER = torch.utils.data.RandomSampler(range(12), generator=torch.Generator().manual_seed(1))


class Samples:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index + torch.randint(9, (2,)).double() + np.random.randint(9) + random.randrange(9)


def train(run):
    model = torch.nn.Linear(2, 1, bias=False, dtype=torch.float64)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 64, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
    noise = np.random.RandomState(0)
    run.keep(model=model, optimizer=optimizer, scheduler=scheduler, noise=noise)

    def evaluate(evaluation):
        run.log(score=sum(evaluation.map(lambda x: x.sum().item())))

    for step in run.steps(evaluate):
        for x in step.microbatches():
            loss = model(x * torch.randint(3, x.shape) + noise.randint(9)).mean()
            step.backward(loss)
            run.log(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        run.state.setdefault("seen", set()).add(step.number)
        if step.number == 7 and "stop" in sys.argv:
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(1)
    print("weights", [value.hex() for value in model.weight[0].tolist()])


job = tenure.Job(
    train=train,
    data=lambda: torch.utils.data.Subset(Samples(), range(0, 24, 2)),
    sampler=lambda epoch, dataset: SAMPLER,
    batch_size=4,
    microbatch=2,
    steps=14,
    workers=1,
    evaluation=tenure.Evaluation(data=Samples(), batch_size=8, every=5),
)
