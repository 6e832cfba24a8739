"""The soak's job: `-- STEPS PAUSE_S`. SIGUSR2 makes a consumer or a worker raise.

The pauses give the faults time to land in steps, evaluations and snapshots alike.
"""

import os
import random
import signal
import sys
import time

import faults
import numpy as np
import torch

import tenure

STEPS, PAUSE_S = int(sys.argv[1]), float(sys.argv[2])


def raise_now(*_):
    faults.note("raised", os.getpid())
    raise RuntimeError("planted fault")


class Samples:
    def __init__(self, length=200):
        self.length, self.poisoned = length, False
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "poisoned", True))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(PAUSE_S / 10)
        if self.poisoned:
            self.poisoned = False
            raise_now()
        return torch.randn(6) + np.random.rand() + random.random(), index


class Slow:
    def state_dict(self):
        time.sleep(PAUSE_S)
        return {}

    def load_state_dict(self, state):
        time.sleep(PAUSE_S)


def train(run):
    signal.signal(signal.SIGUSR2, raise_now)
    layers = torch.nn.Linear(6, 9), torch.nn.BatchNorm1d(9), torch.nn.Dropout(0.3)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(9, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.99, patience=1)
    run.keep(model=model, slow=Slow(), optimizer=optimizer, plateau=plateau)
    net = run.parallel(model)

    def loss_of(model, x, index):
        time.sleep(PAUSE_S)
        return torch.nn.functional.cross_entropy(model(x), index % 4)

    def evaluate(evaluation):
        loss = sum(evaluation.map(lambda batch: loss_of(model, *batch)))
        plateau.step(loss)
        run.state["evaluations"] = run.state.get("evaluations", 0) + 1
        run.log(held_out=loss)

    for step in run.steps(evaluate):
        for x, index in step.microbatches():
            step.backward(loss_of(net, x, index))
            run.log(values=x.double().sum(), indices=index.sum())
        optimizer.step()
        optimizer.zero_grad()


job = tenure.Job(
    train=train,
    data=Samples,
    batch_size=20,
    microbatch=4,
    steps=STEPS,
    workers=2,
    slots=120,
    evaluation=tenure.Evaluation(data=lambda: Samples(37), batch_size=4, every=7),
    policy=tenure.Policy(retries=10**6, snapshot_every=2, checkpoint_every=10 if PAUSE_S else None),
)
