"""This job measures value augmentation: `tenure start augment_job.py -- DEFER`.

It prints the samples per second, the workers' CPU milliseconds per sample, and the bytes of a slot.
"""

import sys

import psutil
import torch
from workloads import Workload, samples_per_s

import tenure


class Crops(Workload):
    batch_size = 4

    def __init__(self) -> None:
        self.volume = torch.randint(0, 256, (1, 64, 64, 64), dtype=torch.uint8)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.volume, self.volume[0] > 20


def train(run: tenure.Run) -> None:
    """Drains the batches, and takes the workers' CPU time before and after."""

    def spent() -> tuple[float, int, int]:
        """Returns the workers' CPU seconds, the samples loaded so far, and a slot's bytes."""
        status = tenure.connect(run.dir).status()
        workers = (psutil.Process(a["pid"]) for a in status["actors"] if a["role"] == "loader")
        slots = status["slots"]
        loaded = slots["frontier"] + slots["leased"] + slots["ready"]
        return sum(sum(worker.cpu_times()[:2]) for worker in workers), loaded, slots["slot_bytes"]

    cpu_before_s, loaded_before, _ = spent()
    speed = samples_per_s((batch for step in run.steps() for batch in step.microbatches()), Crops)
    cpu_s, loaded, slot_bytes = spent()
    print("result", speed, 1000 * (cpu_s - cpu_before_s) / (loaded - loaded_before), slot_bytes)


job = tenure.Job(
    train=train,
    data=Crops,
    batch_size=Crops.batch_size,
    epochs=1,
    workers=2,
    augment=tenure.ValueAugmentation(
        volume=0,
        valid=1,
        defer=sys.argv[1],
        contrast=(0.8, 1.25),
        brightness=(-0.2, 0.2),
        gamma=(0.8, 1.25),
        noise=(0, 0.1),
        blur=(0.5, 1.5),
        blur_along=(1, 2),
        blur_across=(0.3, 0.6),
    ),
)
