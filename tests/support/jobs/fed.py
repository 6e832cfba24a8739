"""Jobs about feeding: `-- KIND [name=value ...]`, with the options and faults of `any_data`."""

import os
import random
import threading
import time

import numpy as np
import torch
from any_data import KIND, OPTIONS, note, strike

import tenure

WIDTH = 1 << 15
HABIT, VERSION = OPTIONS.pop("habit", ""), OPTIONS.pop("version", 0)
COLLATE_S, STEP_S = OPTIONS.pop("collate_s", 0), OPTIONS.pop("step_s", 0)


class Large:
    """Eight of them are enough to be lent."""

    def __getitem__(self, index):
        return torch.full((WIDTH,), float(index)), index


class Texts:
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        return {"number": index, "tokens": torch.arange(1 + index % 5) + torch.rand(())}


class Remote:
    def __getitem__(self, index):
        strike("sample", index)
        time.sleep(0.02)
        note("threads", threading.current_thread().name)
        return {"number": index, "tokens": torch.ones(3) * (random.random() if HABIT else index)}


def collate(samples):
    for sample in samples:
        strike("collate", sample["number"])
    time.sleep(COLLATE_S)
    tokens = torch.nn.utils.rnn.pad_sequence([each["tokens"] for each in samples], True)
    noise = torch.rand(()).item() + np.random.rand() + random.random()
    numbers = [each["number"] for each in samples]
    return {"tokens": tokens + noise, "numbers": numbers, "version": VERSION, "pid": os.getpid()}


def prepare(batch):
    return batch | {"tokens": batch["tokens"] + torch.rand(())}


def is_lent(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= tensor.data_ptr() < high:
                return "columns" in line


def train_on_large(run):
    """Now and then it does something to a batch, so seldom that batches go on being lent."""
    total, kept = torch.zeros(()).double(), []
    run.keep(total=total)
    for step in run.steps():
        for x, index in step.microbatches():
            assert (x == index[:, None]).all(), f"step {step.number} has other samples"
            total += x.double().sum()
            if HABIT == "hoard" or step.number % 10 == 0:
                note("lent", [step.number, is_lent(x)])
                if HABIT in ("keep", "hoard"):
                    kept.append((x[:, :: WIDTH // 64].numpy(), index.numpy().copy()))
                elif HABIT == "torch":
                    x.mul_(-1)
                else:
                    x.numpy()[...] = -1
            for _, index_again in step.microbatches() if step.number % 20 == 0 else ():
                assert torch.equal(_[:, 0], index_again.float())
        strike("step", step.number)
    assert all((x == index[:, None]).all() for x, index in kept), "a kept batch has changed"
    note("kept", len(kept))


def train(run):
    def look(batch):
        return [batch["numbers"], batch["tokens"].double().sum().item()]

    def evaluate(evaluation):
        run.log(held_out=sum(total for _, total in evaluation.map(look)))

    for step in run.steps(evaluate):
        for batch in step.microbatches():
            note("collated", [step.number, batch["version"], batch["pid"] != os.getpid()])
            run.log(tokens=look(batch)[1], numbers=sum(batch["numbers"]))
        time.sleep(STEP_S)
        strike("step", step.number)


def job():
    options = {"batch_size": 8, "shuffle": False, "workers": 2} | OPTIONS
    names = [name for name in ("retries", "sample_timeout", "snapshot_every") if name in options]
    options["policy"] = tenure.Policy(**{name: options.pop(name) for name in names})
    if KIND == "large":
        return tenure.Job(train=train_on_large, data=Large(), **options)
    if KIND == "texts":
        held_out = torch.utils.data.Subset(Texts(), range(9000, 9021))
        options["evaluation"] = tenure.Evaluation(
            data=held_out, batch_size=4, every=5, collate=collate
        )
    data = Texts() if KIND == "texts" else Remote()
    return tenure.Job(train=train, data=data, collate=collate, prepare=prepare, **options)
