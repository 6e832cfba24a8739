"""Each step splits 61 samples in another way, beside a twin that takes the whole batch at once."""

import copy

import torch
from recording import record
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import tenure

SIZE = 61
X = torch.randn(SIZE, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PLACES = torch.arange(SIZE)
LENGTHS = {
    "tokens": PLACES % 5 + 1,
    "growing weights": (PLACES % 20 > 8) * 4 + (PLACES % 7 == 0),
    "empty first microbatches": (PLACES > 10) * 3,
    "empty last microbatches": (PLACES < 10) * 3,
    "an empty rank": ((PLACES < 21) | (PLACES > 40)) * 2,
    "no tokens at all": PLACES * 0,
}
CASES = ("mean", *LENGTHS, "tokens after another pass", "two losses", "gan", "mean again")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        self.unused = nn.Linear(4, 1)

    def forward(self, x):
        return self.body(x), self.unused(x)


def token_loss(net, x, places, case):
    lengths = LENGTHS.get(case, LENGTHS["tokens"]).to(x.device)[places]
    mask = torch.arange(5, device=x.device) < lengths[:, None]
    return (net(x)[0].square().sum(-1) * mask).sum() / mask.sum(), mask.sum()


def work(case, batches, backward, maker, critic, optimizers):
    if case in ("mean", "mean again", "tokens after another pass"):
        for x, _ in batches():
            backward(maker(x)[0].square().mean())
    if case in (*LENGTHS, "tokens after another pass"):
        for x, places in batches():
            backward(*token_loss(maker, x, places, case))
    if case == "two losses":
        for x, _ in batches():
            backward(maker(x)[0].square().mean())
            backward(maker(x)[0].sin().mean())
    if case == "gan":
        for x, _ in batches():
            backward((critic(maker(x)[0].detach())[0] - critic(x)[0]).sigmoid().mean())
        optimizers[1].step()
        for x, _ in batches():
            backward(-critic(maker(x)[0])[0].sigmoid().mean())
    optimizers[0].step()
    for optimizer in optimizers:
        optimizer.zero_grad()


def plain_backward(loss, weight=1):
    if weight:
        loss.backward()


def train(run):
    models = nn.ModuleList([Net(), Net()]).double().to(run.device)
    twins = copy.deepcopy(models)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (*models, *twins)]
    run.keep(models=models, maker=optimizers[0], critic=optimizers[1])
    nets, synchronised = [run.parallel(model) for model in models], []

    def count(name, bucket):
        synchronised.append(name)
        return allreduce_hook(None, bucket)

    if run.ranks > 1:
        for name, net in zip(("maker", "critic"), nets, strict=True):
            net.register_comm_hook(name, count)
    whole = [(X.to(run.device), PLACES.to(run.device))]
    for step in run.steps():
        case = CASES[step.number - 1]
        work(case, step.microbatches, step.backward, *nets, optimizers[:2])
        work(case, lambda: whole, plain_backward, *twins, optimizers[2:])
        pairs = zip(models.parameters(), twins.parameters(), strict=True)
        record(
            run,
            "cases",
            case=case,
            error=torch.stack([(own - twin).abs().max() for own, twin in pairs]).max().item(),
            synchronised=sorted(synchronised),
            places=[places.tolist() for _, places in step.microbatches()],
            wrapper=type(nets[0]).__name__,
        )
        synchronised.clear()


job = tenure.Job(
    train=train,
    data=torch.utils.data.TensorDataset(X, PLACES),
    batch_size=SIZE,
    microbatch=10,
    steps=len(CASES),
    shuffle=False,
    workers=1,
    policy=tenure.Policy(retries=0, loss_limit=1000),
)
