"""This job has an FSDP2 model that takes MB megabytes together with its optimizer.

    tenure start sharded_job.py -- MB MODE
    torchrun ... sharded_job.py MB MODE FOLDER

In the mode `pause`, each form prints for how long its snapshot, or `async_save`, holds up the loop.
Tenure's also prints the CPU time and the MiB that a rank's copy takes. In the mode `train`, each
goes on for ever, and saves every step.
"""

import os
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import model as common
import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

WIDTH, PAUSES = 1024, 12


def build() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    count = max(round(int(sys.argv[1]) * 1e6 / (12 * WIDTH**2)), 1)
    with torch.device("meta"):
        layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(count)]
        model = torch.nn.Sequential(
            torch.nn.Linear(256, WIDTH), *layers, torch.nn.Linear(WIDTH, 10)
        )
    for module in (*layers, model):
        fully_shard(module)
    # Tenure would hold equal shards only once, which no real model has.
    generator = torch.Generator().manual_seed(dist.get_rank())
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().normal_(0, 0.02, generator=generator)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


def _give_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()


def train(run: Any) -> None:
    model, optimizer = build()
    run.keep(model=model, optimizer=optimizer)
    for step in run.steps():
        for x, y in step.microbatches():
            step.backward(torch.nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        if run.rank == 0:
            common.trace(step.number)


def pause(run: Any) -> None:
    model, optimizer = build()
    _give_state(model, optimizer)
    run.keep(model=model, optimizer=optimizer)
    gaps, cpu, left_s, left_cpu_s = [], [], 0.0, 0.0
    for _ in run.steps():
        gaps.append(time.perf_counter() - left_s)
        cpu.append(time.thread_time() - left_cpu_s)
        time.sleep(0.2)
        left_s, left_cpu_s = time.perf_counter(), time.thread_time()
    maps = psutil.Process().memory_maps(grouped=False)
    mebibytes = max(each.rss for each in maps if "snapshot" in each.path) / 2**20
    if run.rank == 0:
        print("result", statistics.median(gaps[4:]), statistics.median(cpu[4:]), mebibytes)


def job() -> object:
    import tenure

    is_pause = sys.argv[2] == "pause"
    return tenure.Job(
        train=pause if is_pause else train,
        data=common.make_data,
        batch_size=common.BATCH_SIZE,
        steps=PAUSES if is_pause else 10**9,
        workers=2,
        policy=tenure.Policy(snapshot_every=1),
    )


def peer(folder: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    saving, (model, optimizer) = dist.new_group(), build()

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def save(step: int) -> Any:
        return dcp.async_save(state(), checkpoint_id=folder / f"{step:09}", process_group=saving)

    if sys.argv[2] == "pause":
        _give_state(model, optimizer)
        gaps = []
        for step in range(5):
            started_s = time.perf_counter()
            future = save(step)
            gaps.append(time.perf_counter() - started_s)
            future.result()
        if rank == 0:
            print("result", statistics.median(gaps[1:]))
        return
    step, future = 0, None
    if whole := sorted(folder.glob("*/.metadata")):
        saved = state()
        dcp.load(saved, checkpoint_id=whole[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        step = int(whole[-1].parent.name)
    loader = torch.utils.data.DataLoader(
        common.make_data(), common.BATCH_SIZE // ranks, shuffle=True, num_workers=1
    )
    while True:
        for x, y in loader:
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if rank == 0:
                common.trace(step)
                shutil.rmtree(folder / f"{step - 3:09}", ignore_errors=True)
            if future:
                future.result()
            future = save(step)


if __name__ == "__main__":
    peer(Path(sys.argv[3]))
