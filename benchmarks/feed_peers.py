"""This script is the peers' side of the feeding benchmark. It prints the samples per second.

    python feed_peers.py PEER WORKLOAD [WORKERS]

Each peer gets two workers unless it is told otherwise, shuffles, and delivers batches of tensors.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, default_collate
from workloads import WORKERS, WORKLOADS, Stalls, samples_per_s


def _torch_loader(kind: Any, workload: Any, workers: int) -> Iterator[Any]:
    options = {"num_workers": workers, "drop_last": True, "collate_fn": workload.collate}
    if workers:
        options["persistent_workers"] = True
    if not workload.is_stream:
        options["shuffle"] = workload is not Stalls
    loader = kind(workload.build(), workload.batch_size, **options)
    while True:
        yield from loader


def _stateful(workload: Any, workers: int) -> Iterator[Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return _torch_loader(StatefulDataLoader, workload, workers)


def _convert(tree: Any, kind: type, change: Any) -> Any:
    return tree_map(lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf, tree)


class _Lazy:
    """Builds the dataset in the process that reads it.

    Its samples are NumPy arrays, since Grain and Zephon pass those through shared memory.
    """

    def __init__(self, workload: Any) -> None:
        self.workload, self.length, self.data = workload, len(workload.build()), None

    def __len__(self) -> int:
        return self.length

    def built(self) -> Any:
        if self.data is None:
            torch.set_num_threads(1)
            self.data = self.workload.build()
        return self.data

    def __getitem__(self, index: int) -> Any:
        sample = self.built()[index]
        if isinstance(sample, torch.Tensor):
            return sample.numpy()
        if isinstance(sample, tuple):
            return tuple(
                part.numpy() if isinstance(part, torch.Tensor) else part for part in sample
            )
        return sample

    def batch(self, indices: list[int]) -> Any:
        data = self.built()
        samples = data.__getitems__(indices) if hasattr(data, "__getitems__") else None
        return (self.workload.collate or default_collate)(samples or [data[at] for at in indices])

    def row(self, row: dict[str, Any]) -> dict[str, Any]:
        """One of Zephon's rows stands for a batch, which is its quickest way with small samples."""
        size = self.workload.batch_size
        indices = [(row["at"] * size + at) % self.length for at in range(size)]
        return {"batch": self.batch(indices)}


def _grain(workload: Any, workers: int) -> Iterator[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source(_Lazy(workload))
    source = source if workload is Stalls else source.shuffle(seed=0)
    reading = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = source.repeat().batch(workload.batch_size, batch_fn=workload.collate)
    options = grain.MultiprocessingOptions(workers, 2)
    for batch in batches.to_iter_dataset(reading).mp_prefetch(options):
        yield _convert(batch, np.ndarray, torch.as_tensor)


def _spdl(workload: Any, workers: int) -> Iterator[Any]:
    """Runs SPDL with threads that each make whole batches."""
    from spdl.pipeline import PipelineBuilder

    def indices() -> Iterator[list[int]]:
        while True:
            order = (torch.arange if workload is Stalls else torch.randperm)(len(data))
            yield from (batch.tolist() for batch in order.split(workload.batch_size))

    data = _Lazy(workload)
    data.built()
    builder = PipelineBuilder().add_source(indices())
    builder = builder.pipe(data.batch, concurrency=workers, output_order="input")
    pipeline = builder.add_sink(4).build(num_threads=workers)
    with pipeline.auto_stop():
        yield from pipeline


def _spdl_shared(workload: Any, workers: int) -> Iterator[Any]:
    """Runs SPDL in a subprocess, whose batches are views of a pool in shared memory."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    pool = SharedMemorySegmentPool(48 << 20, 8)
    yield from iterate_in_subprocess(functools.partial(_spdl, workload, workers), arena=pool)


def _zephon(workload: Any, workers: int) -> Iterator[Any]:
    """Runs Zephon. It holds hundreds of rows at once, so this is for small batches only."""
    from zephon import Dataset, InMemoryShard, Pipeline, StaticMixtureWorkSource

    rows = InMemoryShard([{"at": at} for at in range(1 << 16)])
    source = StaticMixtureWorkSource(
        [Dataset.from_dict("rows", {0: rows})],
        {"rows": 1.0},
        chunk_size=64,
        shuffle_within_shard=workload is not Stalls,
    )
    pipeline = Pipeline(source).map_transform(_Lazy(workload).row, parallelism=workers)
    for record in pipeline.options(runner="process", auto_validation="off"):
        yield record.payload["batch"]


PEERS = {
    "DataLoader": functools.partial(_torch_loader, DataLoader),
    "StatefulDataLoader": _stateful,
    "Grain": _grain,
    "SPDL": _spdl,
    "SPDL, shared memory": _spdl_shared,
    "Zephon": _zephon,
    "DataLoader(num_workers=0)": lambda workload, _: _torch_loader(DataLoader, workload, 0),
}

if __name__ == "__main__":
    workload = WORKLOADS[sys.argv[2]]
    batches = PEERS[sys.argv[1]](workload, int(sys.argv[3]) if sys.argv[3:] else WORKERS)
    print("result", samples_per_s(batches, workload), flush=True)
    batches.close()
