"""Each step makes one mistake, and records what it is told."""

import random

import numpy as np
import torch
from recording import record

import tenure

CASES = []
case = CASES.append


@case
def clear_before_each(run, step, loss, optimizer):
    for x in step.microbatches():
        optimizer.zero_grad()
        step.backward(loss(x))


@case
def zero_after_each(run, step, loss, optimizer):
    for x in step.microbatches():
        step.backward(loss(x.requires_grad_()) + x.sum(), weight=2)
        optimizer.zero_grad(set_to_none=False)


@case
def clear_with_an_input_gradient(run, step, loss, optimizer):
    for x in step.microbatches():
        step.backward(loss(x.requires_grad_()) + x.sum())
        optimizer.zero_grad()


@case
def update_after_each(run, step, loss, optimizer):
    for x in step.microbatches():
        step.backward(loss(x))
        optimizer.step()


@case
def backward_outside(run, step, loss, optimizer):
    step.backward(sum(map(loss, step.microbatches())))


@case
def some_weights(run, step, loss, optimizer):
    for x, weight in zip(step.microbatches(), (1, None), strict=True):
        step.backward(loss(x), weight)


@case
def negative_weight(run, step, loss, optimizer):
    for x in step.microbatches():
        step.backward(loss(x), -1)


@case
def weights_in_two_passes(run, step, loss, optimizer):
    for _ in range(2):
        for x in step.microbatches():
            step.backward(loss(x), 1)


@case
def keep_late(run, step, loss, optimizer):
    run.keep(late=torch.zeros(1))


@case
def loop_twice(run, step, loss, optimizer):
    next(run.steps())


@case
def log_a_vector(run, step, loss, optimizer):
    run.log(loss=torch.zeros(2))


@case
def log_text(run, step, loss, optimizer):
    run.log(loss="1")


@case
def save_elsewhere(run, step, loss, optimizer):
    run.save("folder/best")


@case
def constant_loss_without_weight(run, step, loss, optimizer):
    for _ in step.microbatches():
        step.backward(torch.tensor(0.0), weight=0)


@case
def clear_before_the_first(run, step, loss, optimizer):
    for at, x in enumerate(step.microbatches()):
        if not at:
            optimizer.zero_grad()
        step.backward(loss(x))
    optimizer.step()


def draw():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def train(run):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.keep(model=model, optimizer=optimizer, nothing=None)
    record(run, "draws", where="train", values=draw())
    for step in run.steps():
        record(run, "draws", where=f"step {step.number}", values=draw())
        mistake, told = CASES[step.number - 1], ""
        try:
            mistake(run, step, lambda x: model(x).square().mean(), optimizer)
        except ValueError as error:
            told = str(error)
        record(run, "told", case=mistake.__name__, told=told)
        for number in range(2):
            for at, _ in enumerate(step.microbatches()):
                record(run, "draws", where=f"{step.number} {number} {at}", values=draw())
        optimizer.zero_grad()
    try:
        next(step.microbatches())
    except ValueError as error:
        record(run, "told", case="old_step", told=str(error))


job = tenure.Job(
    train=train, data=torch.ones(8, 2), batch_size=4, microbatch=2, steps=len(CASES), workers=1
)
