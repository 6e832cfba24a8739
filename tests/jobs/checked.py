"""A job for `tenure check`. Its argument names the flaw that it has, if any."""

import sys

import numpy as np
import torch

import tenure

FLAW = sys.argv[1]


class Samples:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        generator = self.generator if FLAW == "generator" else np.random
        return torch.tensor([generator.random()], dtype=torch.float32)


def train(run):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    run.keep(model=model, optimizer=None if FLAW == "unkept" else optimizer)
    for step in run.steps():
        for x in step.microbatches():
            step.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()


job = tenure.Job(train=train, data=Samples, batch_size=2, steps=99, policy=tenure.Policy(retries=0))
