"""This job reads a stream that has exact state, to measure how soon that resumes.

    tenure start resume_job.py
    python resume_job.py STATE STEPS

The second form is the peer. Each prints when every batch came, and that batch's first item.
"""

import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

BATCH_SIZE, WORKERS = 2000, 2


class Numbers(torch.utils.data.IterableDataset):
    count = 0

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.count = state["count"]

    def __iter__(self) -> Iterator[int]:
        lane = torch.utils.data.get_worker_info()
        assert lane
        while True:
            self.count += 1
            yield self.count * lane.num_workers + lane.id


def _consume(batches: Iterator[torch.Tensor]) -> None:
    torch.optim.SGD([torch.zeros(1)])  # Every job has one, and it imports much of torch.
    for batch in batches:
        print("result", time.monotonic(), int(batch[0]), flush=True)


def job() -> object:
    import tenure

    def train(run: tenure.Run) -> None:
        _consume(batch for step in run.steps() for batch in step.microbatches())

    sizes = {"batch_size": BATCH_SIZE, "lanes": WORKERS, "workers": WORKERS}
    return tenure.Job(train=train, data=Numbers(), steps=1, **sizes)


if __name__ == "__main__":
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Numbers(), BATCH_SIZE, num_workers=WORKERS)
    state = Path(sys.argv[1])
    if state.exists():
        loader.load_state_dict(torch.load(state, weights_only=False))
    _consume(itertools.islice(loader, int(sys.argv[2])))
    torch.save(loader.state_dict(), state)
