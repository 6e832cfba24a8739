"""`INDEX:KIND` arguments make samples fail at every load; `INDEX:KIND:once`, at the first."""

import sys

import faults
import torch

import tenure

PLANTED = {int(n): how for n, *how in (arg.split(":") for arg in sys.argv[1:] if ":" in arg)}


class Spoilt:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index in PLANTED:
            kind, *once = PLANTED[index]
            faults.note("attempts", index)
            if kind == "unpicklable":
                return lambda: index
            if faults.first_time(index) or not once:
                faults.inflict(kind)
        return index, torch.rand(())


def sampler(epoch, dataset):
    return range(100, 140 + epoch)


def train(run):
    for step in run.steps():
        for indices, noise in step.microbatches():
            faults.note("seen", *indices.tolist())
            faults.note("noise", *noise.tolist())


job = tenure.Job(
    train=train,
    data=Spoilt,
    sampler=sampler,
    batch_size=4,
    steps=10,
    policy=tenure.Policy(
        retries=1,
        sample_timeout=1,
        on_bad_sample="substitute" if "--substitute" in sys.argv else "fail",
    ),
)
