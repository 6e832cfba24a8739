"""`-- DEFER [collate]`: saves every batch that it is given, and is killed once in step 5."""

import sys

import faults
import torch
from volume_data import RANGES, Volumes

import tenure


def train(run):
    def save(phase, batch):
        assert batch["index"].is_cpu
        torch.save(batch, faults.LAB / f"{phase}-{batch['index'][0]}-{run.completed_steps}.batch")

    for step in run.steps(lambda evaluation: evaluation.map(lambda b: save("evaluation", b))):
        with torch.autocast(run.device.type):
            for batch in step.microbatches():
                save("train", batch)
                batch["volume"].zero_()
        if step.number == 5 and faults.first_time("kill"):
            faults.inflict("kill")


recipe = tenure.ValueAugmentation(valid="valid", defer=sys.argv[1], **RANGES)
job = tenure.Job(
    train=train,
    data=Volumes,
    batch_size=5,
    microbatch=3,
    steps=8,
    slots=12,
    shuffle=False,
    collate=torch.utils.data.default_collate if "collate" in sys.argv else None,
    augment=recipe,
    prepare=lambda batch: batch | {"peak": batch["volume"].flatten(1).amax(1)},
    on_cpu=["index"],
    evaluation=tenure.Evaluation(
        data=lambda: Volumes(3),
        batch_size=2,
        every=4,
        augment=recipe if "collate" in sys.argv else None,
        on_cpu=["index"],
    ),
)
