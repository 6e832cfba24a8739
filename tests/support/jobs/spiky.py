"""A job to go back in. With `--pass-over`, its own loop leaves steps out, as a skip must."""

import argparse
import time

import faults
import torch
from torch.utils.data import IterableDataset, get_worker_info

import tenure

SCALE = 1.0

parser = argparse.ArgumentParser()
parser.add_argument("--kind", default="")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--pace", type=float, default=0.0)
for name in ("pass-over", "spikes", "gates", "kills"):
    parser.add_argument(f"--{name}", type=int, nargs="*", default=[])
parser.add_argument("--scale-after", type=float, nargs=2, default=[0, SCALE])
options = parser.parse_args()
print("the job prints this as it is imported")


class Samples:
    def __len__(self):
        return 42

    def __getitem__(self, index):
        return torch.randn(5) + index / 42, index


class Stream(IterableDataset):
    def __iter__(self):
        lane = get_worker_info().id
        return (Samples()[100 * lane + position] for position in range((31, 14)[lane]))


def lists(epoch, dataset):
    order = torch.randperm(len(dataset)).tolist()
    return [order[start : start + 2 + start % 2] for start in range(0, 39, 3)]


def train(run):
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 2))
    if "sharded" in options.kind:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    run.keep(model=model, optimizer=optimizer, scheduler=scheduler)
    net = run.parallel(model)

    def evaluate(evaluation):
        error = sum(evaluation.map(lambda batch: model(batch[0]).square().mean().item()))
        run.log(error=error, accuracy={4: 0.5, 8: 0.9, 12: 0.8}.get(run.completed_steps, 0.1))

    for step in run.steps(evaluate):
        if step.number in options.gates:
            faults.gate(step.number)
        if step.number in options.kills and (faults.LAB / "armed").exists():
            _ = faults.first_time(step.number) and faults.inflict("kill")
        if step.number in options.pass_over:
            continue
        time.sleep(options.pace)
        after, later = options.scale_after
        scale, seen = later if step.number > after else SCALE, []
        for x, index in step.microbatches():
            loss = scale * torch.nn.functional.cross_entropy(net(x), index % 2)
            step.backward(loss + 1e4 * (step.number in options.spikes))
            run.log(loss=loss + 1e4 * (step.number in options.spikes), total=x.sum())
            seen += index.tolist()
        if "sharded" in options.kind and not step.indices:
            seen = []  # A rank that has no samples has run a borrowed one.
        assert step.indices == [index % 100 for index in seen]
        faults.note(f"seen-{run.rank}", step.number, *seen)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


data = {"data": Samples, "batch_size": 4, "drop_last": False}
if "streamed" in options.kind:
    data |= {"data": Stream, "lanes": 2}
if "bundles" in options.kind:
    data = {"data": Samples, "batch_sampler": lists, "microbatches": 2}

job = tenure.Job(
    train=train,
    **data,
    steps=options.steps,
    workers=1,
    evaluation=tenure.Evaluation(data=Samples, batch_size=21, every=4),
    policy=tenure.Policy(checkpoint_every=5),
)
