"""The soak's job: `-- STEPS PAUSE_S KIND`. SIGUSR2 makes a consumer or a worker raise.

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
from torch.utils.data import IterableDataset, get_worker_info

import tenure

STEPS, PAUSE_S = int(sys.argv[1]), float(sys.argv[2])
IS_STREAMED = "streamed" in sys.argv[3]
LANES = (190, 111, 0, 7, 33, 21)  # On one host an epoch's last step has two items.
HELD_OUT_LANES = (18, 0, 8, 11)


def raise_now(*_):
    faults.note("raised", os.getpid())
    raise RuntimeError("planted fault")


class Samples:
    poisoned = False

    def __init__(self, length=200):
        self.length = length
        signal.signal(signal.SIGUSR2, lambda *_: setattr(Samples, "poisoned", True))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(PAUSE_S / 10)
        if Samples.poisoned:
            Samples.poisoned = False
            raise_now()
        return torch.randn(6) + np.random.rand() + random.random(), index


class Stream(IterableDataset):
    def __init__(self, lengths=LANES):
        self.lengths, self.samples, self.position = lengths, Samples(sum(lengths)), 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def __iter__(self):
        lane = get_worker_info().id
        while self.position < self.lengths[lane]:
            sample = self.samples[sum(self.lengths[:lane]) + self.position]
            self.position += 1
            yield sample


class Slow:
    def state_dict(self):
        time.sleep(PAUSE_S)
        return {}

    def load_state_dict(self, state):
        time.sleep(PAUSE_S)


def train(run):
    signal.signal(signal.SIGUSR2, raise_now)
    # Three values to a channel, since a short step's microbatch may have one sample.
    norm = torch.nn.Unflatten(1, (3, 3)), torch.nn.BatchNorm1d(3), torch.nn.Flatten()
    layers = torch.nn.Linear(6, 9), *norm, torch.nn.Dropout(0.3)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(9, 4))
    if "sharded" in sys.argv[3]:
        from torch.distributed.fsdp import fully_shard

        for part in (model[0], model):
            fully_shard(part)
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


data, held_out = {"data": Samples}, {"data": lambda: Samples(37)}
if IS_STREAMED:
    data = {"data": Stream, "lanes": len(LANES), "drop_last": False}
    held_out = {"data": lambda: Stream(HELD_OUT_LANES), "lanes": len(HELD_OUT_LANES)}

job = tenure.Job(
    train=train,
    **data,
    batch_size=20,
    microbatch=4,
    steps=STEPS,
    workers=2,
    slots=120,
    collate=torch.utils.data.default_collate if IS_STREAMED else None,
    collate_in="workers" if IS_STREAMED else "consumer",
    evaluation=tenure.Evaluation(**held_out, batch_size=4, every=7),
    policy=tenure.Policy(retries=10**6, snapshot_every=2, checkpoint_every=10 if PAUSE_S else None),
)
