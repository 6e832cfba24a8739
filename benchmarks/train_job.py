"""This job is Tenure's side of the training benchmarks.

tenure start train_job.py -- light | heavy | idle | snapshot MB
"""

import itertools
import statistics
import sys
import time

import model as common
import torch

import tenure


def train(run: tenure.Run) -> None:
    model = common.make_heavy_model() if sys.argv[1] == "heavy" else common.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    run.keep(model=model, optimizer=optimizer)
    net = run.parallel(model)
    for step in run.steps():
        for x, y in step.microbatches():
            loss = torch.nn.functional.cross_entropy(net(x), y)
            step.backward(loss)
            run.log(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        if run.rank == 0:
            common.trace(step.number)


def keep_state(run: tenure.Run) -> None:
    """Prints the time between steps that do nothing, with this many MB kept, and a bare copy's."""
    tensors = [torch.ones(int(sys.argv[2]) * 2500) for _ in range(100)]
    run.keep(**{f"tensor{at}": tensor for at, tensor in enumerate(tensors)})
    targets = [tensor.clone() for tensor in tensors]
    gaps, copies, left_s = [], [], 0.0
    for _ in run.steps():
        entered_s = time.perf_counter()
        gaps.append(entered_s - left_s)
        torch._foreach_copy_(targets, tensors)
        copies.append(time.perf_counter() - entered_s)
        time.sleep(0.01)
        left_s = time.perf_counter()
    print("result", statistics.median_high(gaps[4:]), statistics.median_high(copies[4:]))


def idle(run: tenure.Run) -> None:
    """Prints the median time of steps that do nothing, which is what agreeing on them takes."""
    times_s = [time.perf_counter() for _ in run.steps()][500:]
    if run.rank == 0:
        print("result", statistics.median(b - a for a, b in itertools.pairwise(times_s)))


def job() -> tenure.Job:
    snapshots = sys.argv[1] == "snapshot"
    if sys.argv[1] == "idle":
        return tenure.Job(train=idle, data=range(1 << 20), batch_size=4, steps=2500, workers=1)
    return tenure.Job(
        train=keep_state if snapshots else train,
        data=common.make_data,
        batch_size=common.BATCH_SIZE,
        steps=15 if snapshots else 10**9,
        workers=2,
        policy=tenure.Policy(snapshot_every=1 if snapshots else None),
    )
