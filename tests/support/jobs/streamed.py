"""Notes each sample's epoch, start times and window. Rank 1 is killed once. `-- [COARSE_START]`"""

import json
import sys
from collections.abc import Mapping

import faults
import numpy as np

import tenure

START = np.datetime64("2000-01-01")


def stream(count, start=START):
    def open_it():
        import xarray

        times = np.datetime64(start) + np.arange(count)
        return xarray.Dataset({"t": (("time", "x"), np.arange(count)[:, None])}, {"time": times})

    return tenure.Stream(open_it)


def train(run):
    for step in run.steps():
        for batch in step.microbatches():
            assert isinstance(batch, Mapping)
            assert batch.epoch == step.epoch
            for name, variables in batch.items():
                days = (batch.times[name] - START) // np.timedelta64(1, "D")
                assert days.tolist() == variables["t"][..., 0].tolist()
            starts = (batch[name]["t"][:, 0, 0].tolist() for name in ("fine", "coarse", "other"))
            for row in zip(*starts, strict=True):
                faults.note("seen", json.dumps([batch.epoch, *row, batch["other"]["t"].shape[1]]))
        if step.number == 4 and run.rank == 1 and faults.first_time("kill"):
            faults.inflict("kill")


once = tenure.Needs(["t"])
data = tenure.Streams(
    {"fine": stream(14), "coarse": stream(20, *sys.argv[1:]), "other": stream(50)},
    objectives=[{"fine": once, "coarse": once}, {"other": tenure.Needs(["t"], {0: 2, 2: 4})}],
)
job = tenure.Job(train=train, data=data, batch_size=7, microbatch=2, epochs=3)
