"""Notes what it draws in each place. Its arguments say where it sets a seed, as `PLACE=SEED`."""

import os
import random
import sys

import faults
import numpy as np
import torch

import tenure

SEEDS = dict(each.split("=") for each in sys.argv[1:])
SETTERS = {"torch": torch.manual_seed, "numpy": np.random.seed, "random": random.seed}


def set_seeds(place, offset=0):
    for library, set_seed in SETTERS.items():
        if seed := SEEDS.get(f"{place}.{library}"):
            set_seed((int.from_bytes(os.urandom(3)) if seed == "any" else int(seed)) + offset)


def draws():
    unseeded = np.random.default_rng().integers(1 << 40), random.Random().getrandbits(40)
    return hash((torch.rand(()).item(), np.random.rand(), random.random())), hash(unseeded)


set_seeds("import")
AT_IMPORT = draws() if "draws" in SEEDS else (0, 0)


class Samples:
    def __init__(self):
        self.noise = np.random.default_rng(int(SEEDS["held"])) if "held" in SEEDS else None

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index, *draws(), self.noise.integers(1 << 40) if self.noise else 0


def train(run):
    set_seeds("train", run.rank * ("by_rank" in SEEDS))
    drawn = run.state.setdefault("drawn", {"import": AT_IMPORT, "set-up": draws()})
    for step in run.steps():
        if step.number == 2 and os.environ.get("KILL") and faults.first_time("kill"):
            faults.inflict("kill")
        faults.note(f"steps-{run.rank}", step.number, *draws())
        drawn[f"step {step.number}"] = draws()
        for indices, *others in step.microbatches():
            drawn[f"order {step.number}"] = indices.tolist()
            drawn[f"samples {step.number}"] = [each.tolist() for each in others]
    faults.note("drawn", repr(drawn).replace(" ", ""))


job = tenure.Job(
    train=train, data=Samples, batch_size=8, steps=3, seed=int(SEEDS.get("job", 0)), workers=1
)
