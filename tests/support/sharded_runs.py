"""Runs `jobs/sharded.py`, and trains its model in a plain loop to compare with."""

import torch
from any_data_runs import arguments
from jobs.sharded_model import Model, Samples, loss_and_weight, optimizer_arguments

from harness import JOBS, decoded
from tenure.state.opening import CheckpointFolder

JOB = JOBS / "sharded.py"


def start(lab, kind, *flags, expect=0, **options):
    """Runs the job to its end, and returns the output. The options are the job's arguments."""
    if "--fresh" not in flags:
        flags += ("--continue",)  # Otherwise a run folder refuses other arguments.
    return lab.tenure("start", JOB, *flags, *arguments(kind, **options), expect=expect).stdout


def newest(lab):
    return max(lab.dir.glob("checkpoints/step-*"))


def whole(path):
    """Reads a checkpoint, and puts its shards together if it is a folder."""
    if path.is_dir():
        return decoded(CheckpointFolder(path).whole()[0])
    return decoded(torch.load(path, weights_only=True))


def in_order(steps, size=50):
    """The sample numbers of each step of the unshuffled job."""
    epoch = [range(202)[at : at + size] for at in range(0, 202, size)]
    return [epoch[n % len(epoch)] for n in range(steps)]


def plain_loop(batches, is_weighted=False):
    model = Model(0)
    optimizer = torch.optim.AdamW(optimizer_arguments(model), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for numbers in batches:
        optimizer.zero_grad()
        batch = torch.utils.data.default_collate([Samples(0)[number] for number in numbers])
        loss, weight = loss_and_weight(model, batch, is_weighted)
        (loss if weight else model(batch["x"]).sum() * 0).backward()
        optimizer.step()
        scheduler.step()
    return model, optimizer, scheduler


def assert_matches(state, model, optimizer, _):
    torch.testing.assert_close(dict(state["model"]), dict(model.state_dict()), rtol=0, atol=1e-6)
    wanted = optimizer.state_dict()["state"]
    torch.testing.assert_close(state["optimizer"]["state"], wanted, rtol=1e-4, atol=1e-6)
