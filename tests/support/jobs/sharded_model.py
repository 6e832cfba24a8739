"""The model and the data of `sharded`, which the tests also train in a plain loop."""

import torch


class Samples:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"number": index, "x": torch.sin(torch.arange(1.0, 5.0) * index)}


class Model(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = torch.nn.Linear(4, 6), torch.nn.Linear(6, 5)
        self.dropout, self.head = torch.nn.Dropout(dropout), torch.nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.dropout(self.down(self.up(x).tanh()).tanh())).float().clone()


def optimizer_arguments(model):
    """Adam with so large an epsilon still notices a gradient that is wrongly scaled."""
    split = [*model.up.parameters(), *model.down.parameters()]
    return [{"params": split, "eps": 1.0}, {"params": [*model.head.parameters()], "eps": 1.0}]


def loss_and_weight(model, batch, is_weighted):
    """With weights, some microbatches have none, and so a loss that is NaN."""
    number = batch["number"]
    weights = (number % 5 * (number % 50 > 8)).float() if is_weighted else torch.ones(len(number))
    errors = (model(batch["x"]) - (number[:, None] % 7)).square().mean(1)
    return (errors * weights).sum() / weights.sum(), weights.sum()
