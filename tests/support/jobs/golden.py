"""The job behind `fixtures/golden-bits.json`: `-- KIND`. It must never change.

It logs what it is fed and what it draws, and prints its weights. Every number is a whole number or
a short binary fraction, so that any CPU gives the same bits.
"""

import random
import sys

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import tenure

KIND = sys.argv[1]


def draw(index):
    noise = torch.randint(9, (2,)).double() + np.random.randint(9) + random.randrange(9)
    return index + noise


class Samples:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return draw(index)


class Stream(IterableDataset):
    def __iter__(self):
        lane = get_worker_info().id
        return (draw(100 * lane + position) for position in range((11, 2, 7)[lane]))


def lists(epoch, dataset):
    order = torch.randperm(len(dataset)).tolist()
    return [order[:1], order[1:4], order[4:10], order[10:12], order[12:16], order[16:]]


def collate(samples):
    return torch.stack(samples) + torch.randint(3, ())


def train(run):
    model = torch.nn.Linear(2, 4, bias=False, dtype=torch.float64)
    with torch.no_grad():
        model.weight.copy_(torch.randint(9, (4, 2)))
    if KIND == "sharded":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 64, momentum=0.5)
    run.keep(model=model, optimizer=optimizer)

    def evaluate(evaluation):
        run.log(score=sum(evaluation.map(lambda x: x.sum().item() + random.randrange(9))))

    for step in run.steps(evaluate):
        run.log(drawn=random.randrange(1000))
        for x in step.microbatches():
            step.backward(model(x * torch.randint(3, x.shape)).sum(1).mean())
            run.log(fed=x.sum())
        optimizer.step()
        optimizer.zero_grad()
    weight = model.weight.full_tensor() if KIND == "sharded" else model.weight
    print("weights", *(value.hex() for value in weight.flatten().tolist()))


DATA = {
    "indexed": {"data": Samples, "batch_size": 8, "microbatch": 2},
    "batched": {"data": Samples, "batch_sampler": lists, "microbatches": 2},
    "streamed": {"data": Stream, "lanes": 3, "batch_size": 8, "microbatch": 2},
    "sharded": {"data": Samples, "batch_size": 8, "microbatch": 2, "ranks": 2},
}

job = tenure.Job(
    train=train,
    **DATA[KIND],
    collate=collate,
    epochs=3,
    workers=1,
    evaluation=tenure.Evaluation(data=Samples, batch_size=8, every=4),
)
