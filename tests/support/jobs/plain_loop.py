"""A job that a plain PyTorch loop can repeat: in order, in double precision, with no dropout."""

import torch

import tenure


def data():
    x = torch.linspace(-2, 2, 47 * 3, dtype=torch.double).view(47, 3).mul(5).sin()
    return torch.utils.data.TensorDataset(x, x.prod(1, keepdim=True))


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    return model.double(), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(run):
    model, optimizer = build()
    run.keep(model=model, optimizer=optimizer)
    for step in run.steps():
        for x, y in step.microbatches():
            step.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()


job = tenure.Job(train=train, data=data, batch_size=10, microbatch=4, epochs=3, shuffle=False)
