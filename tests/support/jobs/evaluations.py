"""Named sets in the fewest slots, with kills in and after a map, and a stop that adds a phase."""

import contextlib
import os

import faults
import torch
from recording import record
from torch import nn

import tenure


class Numbers:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        faults.note("loaders", os.getpid())
        return torch.tensor([float(index)])


class Merging(nn.Identity):
    """Like a LoRA layer, it does more on a change of mode than set the flag."""

    merged = False

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 2), nn.BatchNorm1d(2), nn.Dropout(), Merging())
        self.register_buffer("mark", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self[2].eval()


def train(run):
    model = Net().to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    run.keep(model=model, optimizer=optimizer, plateau=plateau)
    net = run.parallel(model)
    model.cache = torch.zeros(run.rank + 1, device=run.device)

    def evaluate(evaluation):
        step = evaluation.step

        def look(x):
            return {
                "ids": x.flatten().int().tolist(),
                "picture": x * 2,
                "output": net(x).sum().item(),
                "mark": model.mark.item(),
                "busy": torch.is_grad_enabled() or any(m.training for m in model.modules()),
            }

        def picture(x):
            first = int(x[0])
            if (step, first) == (3, 160) and faults.first_time("in-a-map"):
                faults.inflict("kill")
            record(run, "calls", step=step, first=first)
            return x.flatten().repeat(2000)

        def spoil(x):
            model.mark.fill_(-1)
            raise KeyError

        plateau.step(1.0)
        run.state["evaluations"] = [*run.state.get("evaluations", []), step]
        if step == 6:
            return
        model.mark.fill_(run.rank + 10)
        with contextlib.suppress(KeyError):
            evaluation["large"].map(spoil)
        rows = evaluation["eleven"].map(look)
        large = torch.cat([row[:8] for row in evaluation["large"].map(picture)])
        record(
            run,
            "phases",
            step=step,
            sizes={name: evaluation[name].size for name in evaluation},
            rows=[row | {"picture": row["picture"].flatten().tolist()} for row in rows],
            devices=sorted({str(row["picture"].device) for row in rows}),
            large=large.int().tolist(),
            one=evaluation["one"].map(len),
            again=evaluation["eleven"].map(len),
            modes=[module.training for module in model] + [model[3].merged],
            mark=model.mark.item(),
        )
        run.log(count=sum(len(row["ids"]) for row in rows))
        if step == 9 and run.rank == 0 and faults.first_time("after-the-maps"):
            faults.inflict("kill")

    for step in run.steps(evaluate):
        for x in step.microbatches():
            step.backward(net(torch.cat([x, x + 1])).square().mean() / 100)
        optimizer.step()
        optimizer.zero_grad()
        if step.number == 10 and run.rank == run.ranks - 1:
            run.stop()


sets = {"eleven": Numbers(11), "one": Numbers(1), "large": Numbers(200)}
job = tenure.Job(
    train=train,
    data=Numbers(26),
    batch_size=8,
    drop_last=True,
    slots=8,
    epochs=10,
    workers=2,
    evaluation=tenure.Evaluation(data=sets, batch_size=8, initial=True),
)
