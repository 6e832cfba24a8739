"""This job fits a line to data with one corrupt reading, so its loss spikes at step 209.

docs/experiments.md walks through finding that step, and going on without it.
"""

import torch

import tenure


def data() -> torch.utils.data.TensorDataset:
    x = torch.randn(6400, 8)
    y = x.sum(1, keepdim=True) + 0.1 * torch.randn(6400, 1)
    y[3333] = 9999
    return torch.utils.data.TensorDataset(x, y)


def train(run: tenure.Run) -> None:
    model = torch.nn.Linear(8, 1).to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in run.steps():
        for x, y in step.microbatches():
            loss = torch.nn.functional.mse_loss(model(x), y)
            step.backward(loss)
            run.log(loss=loss)
        optimizer.step()
        optimizer.zero_grad()


policy = tenure.Policy(checkpoint_every=50)
job = tenure.Job(train=train, data=data, batch_size=16, epochs=1, shuffle=False, policy=policy)
