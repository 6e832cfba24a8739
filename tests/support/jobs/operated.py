"""A small job with everything that can be kept. Tests copy it and edit its constants."""

import sys
import time

import faults
import torch

import tenure

LR = 0.01
GAMMA = 0.99
WIDTH = 8
BATCH = 8
WORKERS = 1
SEED = 0
SHUFFLE = True
LENGTH = 40
STEPS = 1_000_000
CHECKPOINT_EVERY = None
EVALUATE_EVERY = 10
PACE_S = 0.01
VERSION = 1
BROKEN = ""
BROKEN_FROM = 0
FITS = None
HELPER = False
GATED_STEP = None
GATED_GROUP = None


class Samples:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        faults.note("loads", index)
        return torch.randn(4), index, VERSION


def break_in(place, step=0):
    if place == BROKEN and step >= BROKEN_FROM:
        faults.note("broken", place)
        raise RuntimeError(f"broken {place}")


def train(run):
    break_in("setup")
    helper = __import__("helper").VALUE if HELPER else 0
    model = torch.nn.Sequential(
        torch.nn.Linear(4, WIDTH), torch.nn.Dropout(0.2), torch.nn.Linear(WIDTH, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    by_step = torch.optim.lr_scheduler.StepLR(optimizer, 50, GAMMA)
    by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=7, growth_factor=1.01)
    run.keep(model=model, optimizer=optimizer, by_step=by_step, by_epoch=by_epoch, scaler=scaler)
    net = run.parallel(model)

    def score(batch):
        group = int(batch[1][0]) // 2
        if group == GATED_GROUP and faults.first_time(f"group-{VERSION}"):
            faults.gate(f"group-{VERSION}")
        if GATED_GROUP is not None:
            faults.note("groups", run.completed_steps, group)
            time.sleep(PACE_S * 5)
        return VERSION

    def evaluate(evaluation):
        run.log(scored_by=sum(evaluation.map(score)) / 6)
        run.state["evaluations"] = run.state.get("evaluations", 0) + 1

    for step in run.steps(evaluate):
        break_in("step", step.number)
        if step.number == GATED_STEP:
            faults.gate("step")
        for x, _, loaded_by in step.microbatches():
            if FITS is not None and len(x) > FITS:
                torch.empty(1 << 50, dtype=torch.uint8)
            step.backward(net(x).square().mean(), scaler=scaler)
            run.log(microbatch=len(x), loaded_by=loaded_by[0])
        run.log(lr=optimizer.param_groups[0]["lr"], version=VERSION, helper=helper)
        run.log(ranks=run.ranks, arguments=len(sys.argv) - 1, replayed=step.replayed)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        by_step.step()
        if step.ends_epoch:
            by_epoch.step()
        if run.rank == 0:
            faults.note("steps", step.number)
        time.sleep(PACE_S)
    run.save("final")


job = tenure.Job(
    train=train,
    data=Samples(LENGTH),
    batch_size=BATCH,
    microbatch=4,
    steps=STEPS,
    seed=SEED,
    shuffle=SHUFFLE,
    workers=WORKERS,
    evaluation=tenure.Evaluation(data=Samples(12), batch_size=2, every=EVALUATE_EVERY),
    policy=tenure.Policy(retries=1, checkpoint_every=CHECKPOINT_EVERY),
)
