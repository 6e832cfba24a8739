"""Tenure's side of the feeding benchmark: `tenure start feed_job.py -- WORKLOAD`."""

import sys

from workloads import WORKERS, WORKLOADS, samples_per_s

import tenure


def job() -> tenure.Job:
    workload = WORKLOADS[sys.argv[1]]

    def train(run: tenure.Run) -> None:
        batches = (batch for step in run.steps() for batch in step.microbatches())
        print("result", samples_per_s(batches, workload))

    return tenure.Job(
        train=train,
        data=workload,
        batch_size=workload.batch_size,
        epochs=100,
        workers=WORKERS,
        shuffle=sys.argv[1] != "stalls",  # So that every contender meets the same stalls.
    )
