"""This job has real models, whose recovery `standbys.py` measures.

    tenure start real_job.py -- MODEL
    torchrun real_job.py MODEL FILE

The second form is the peer, which writes a checkpoint after every step and continues from it. MODEL
is `distilgpt2`, `transformer`, `compiled` or `tiny`.
"""

import os
import sys

import model as common
import torch
from torch import nn
from train_peers import join_group

import tenure

KIND, CONTEXT = sys.argv[1], 64
BATCH_SIZE = 2 if KIND == "distilgpt2" else 8
if KIND == "distilgpt2":
    from transformers import AutoModelForCausalLM


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(192, 4, 768, batch_first=True, norm_first=True)
        self.tokens, self.head = nn.Embedding(256, 192), nn.Linear(192, 256)
        self.blocks = nn.TransformerEncoder(
            layer, 1 if KIND == "tiny" else 4, enable_nested_tensor=False
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.tokens(tokens[:, :-1])))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def make_model() -> nn.Module:
    if KIND == "distilgpt2":
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    model = Transformer()
    if KIND == "compiled":
        model.compile()
    return model


def loss_of(net: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return net(tokens, labels=tokens).loss if KIND == "distilgpt2" else net(tokens)


def data() -> torch.Tensor:
    return torch.randint(256, (4096, CONTEXT))


def train(run: tenure.Run) -> None:
    model = make_model().to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    run.keep(model=model, optimizer=optimizer)
    net = run.parallel(model)
    for step in run.steps():
        for tokens in step.microbatches():
            loss = loss_of(net, tokens)
            step.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        if run.rank == 0 and not (step.replayed and step.number == 1):
            common.trace(step.number)


def elastic(path: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device(f"cuda:{rank}" if torch.cuda.is_available() else "cpu")
    model = net = make_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    step = 0
    if os.path.exists(path):
        saved = torch.load(path, mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    if ranks > 1:
        join_group(rank, ranks)
        net = nn.parallel.DistributedDataParallel(model)
    while True:
        for tokens in data().split(BATCH_SIZE // ranks):
            loss = loss_of(net, tokens.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            step += 1
            if rank == 0:
                common.trace(step)
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "step": step}, f"{path}.partial")
                os.replace(f"{path}.partial", path)


policy = tenure.Policy(snapshot_every=1)
job = tenure.Job(
    train=train, data=data, batch_size=BATCH_SIZE, steps=10**9, workers=1, policy=policy
)

if __name__ == "__main__":
    elastic(sys.argv[2])
