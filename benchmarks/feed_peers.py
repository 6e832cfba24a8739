"""The peers' side of the feeding benchmark: `python feed_peers.py PEER WORKLOAD`.

Each gets two workers, shuffles, and delivers batches of torch tensors.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate
from workloads import LENGTH, WORKERS, WORKLOADS, Stalls, samples_per_s


def _torch_loader(kind: Any, data: Any, workers: int) -> Iterator[Any]:
    options = {"persistent_workers": True} if workers else {}
    shuffle = not isinstance(data, Stalls)
    loader = kind(data, data.batch_size, shuffle, num_workers=workers, drop_last=True, **options)
    while True:
        yield from loader


def _stateful(data: Any) -> Iterator[Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return _torch_loader(StatefulDataLoader, data, WORKERS)


class _AsArrays:
    """Grain passes NumPy arrays through shared memory, so it is given those."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.data = None

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> Any:
        if self.data is None:
            torch.set_num_threads(1)
            self.data = self.kind()
        sample = self.data[index]
        if isinstance(sample, torch.Tensor):
            return sample.numpy()
        return tuple(part.numpy() if isinstance(part, torch.Tensor) else part for part in sample)


def _grain(data: Any) -> Iterator[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source(_AsArrays(type(data)))
    source = source if isinstance(data, Stalls) else source.shuffle(seed=0)
    reading = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = source.repeat().batch(data.batch_size).to_iter_dataset(reading)
    for batch in batches.mp_prefetch(grain.MultiprocessingOptions(WORKERS, 2)):
        yield (
            tuple(map(torch.as_tensor, batch))
            if isinstance(batch, tuple)
            else torch.as_tensor(batch)
        )


def _spdl(data: Any) -> Iterator[Any]:
    """Two threads, each making whole batches."""
    from spdl.pipeline import PipelineBuilder

    def indices() -> Iterator[list[int]]:
        while True:
            order = (
                torch.arange(len(data)) if isinstance(data, Stalls) else torch.randperm(len(data))
            )
            yield from (batch.tolist() for batch in order.split(data.batch_size))

    def load(batch: list[int]) -> Any:
        return default_collate([data[index] for index in batch])

    torch.set_num_threads(1)
    builder = PipelineBuilder().add_source(indices())
    builder = builder.pipe(load, concurrency=WORKERS, output_order="input").add_sink(4)
    pipeline = builder.build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield from pipeline


PEERS = {
    "DataLoader": lambda data: _torch_loader(DataLoader, data, WORKERS),
    "StatefulDataLoader": _stateful,
    "Grain": _grain,
    "SPDL": _spdl,
    "DataLoader(num_workers=0)": lambda data: _torch_loader(DataLoader, data, 0),
}

if __name__ == "__main__":
    workload = WORKLOADS[sys.argv[2]]
    batches = PEERS[sys.argv[1]](workload())
    print("result", samples_per_s(batches, workload), flush=True)
    batches.close()
