"""This is the job of `scale.py`, whose steps do nothing: `tenure start scale_job.py -- LENGTH`."""

import sys
import time

import tenure


def train(run: tenure.Run) -> None:
    for step in run.steps():
        if step.number == 1:
            print("first", time.monotonic())
        for indices in step.microbatches():
            run.log(index=indices[0])


job = tenure.Job(train=train, data=range(int(sys.argv[1])), batch_size=16, steps=10**9, workers=2)
