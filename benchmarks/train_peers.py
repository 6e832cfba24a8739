"""This script is the peers' side of the training benchmarks.

`torchrun ... train_peers.py elastic FILE` writes a checkpoint every step, and continues from it.
`python train_peers.py bare STEPS` trains on batches that are already in memory.
"""

import itertools
import os
import sys

import model as common
import torch
import torch.distributed as dist


def join_group(rank: int, ranks: int) -> None:
    store: dist.Store | None = None
    if os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True":
        # The agent's store outlives a restart, so each attempt keeps its keys apart.
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def elastic(path: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    model = net = common.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    step = 0
    if os.path.exists(path):
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    if ranks > 1:
        join_group(rank, ranks)
        net = torch.nn.parallel.DistributedDataParallel(model)
    loader = torch.utils.data.DataLoader(
        common.make_data(),
        common.BATCH_SIZE // ranks,
        shuffle=True,
        num_workers=2 // ranks,
        persistent_workers=True,
    )
    while True:
        for x, y in loader:
            _update(net, optimizer, x, y)
            step += 1
            if rank == 0:
                common.trace(step)
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "step": step}, f"{path}.partial")
                os.replace(f"{path}.partial", path)


def bare(steps: int) -> None:
    model = common.make_heavy_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = list(torch.utils.data.DataLoader(common.make_data(), common.BATCH_SIZE))
    for step, (x, y) in zip(range(1, steps + 1), itertools.cycle(batches)):
        _update(model, optimizer, x, y)
        common.trace(step)


def _update(
    net: torch.nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor
) -> None:
    torch.nn.functional.cross_entropy(net(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    if sys.argv[1] == "elastic":
        elastic(sys.argv[2])
    else:
        bare(int(sys.argv[2]))
