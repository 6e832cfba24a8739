"""This module sends metrics to Weights & Biases, into a run that has the same ID as ours.

Online, W&B says at which of its own steps a run goes on, which gives us the mark. It refuses
earlier steps, so its count jumps ahead at a rewind, and the charts go by our metric `step` instead.
Offline, a run can be neither resumed nor read, so it is written anew from `metrics.jsonl`.
"""

import os
import shutil
from pathlib import Path

import wandb

from tenure.actors.trackers.actor import Mark
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.metrics import PHASES, Row

_REWIND_SPAN = 10**9  # How far W&B's own step jumps at each rewind.


class WandbWriter:
    """A `WandbWriter` is the `MetricWriter` for Weights & Biases."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._open()

    def _open(self) -> None:
        folder = self._folder
        identity, home = folder.identity(), os.environ.get("WANDB_DIR") or folder.path
        self._run = run = wandb.init(
            id=identity["id"],
            dir=home,
            name=os.environ.get("WANDB_NAME") or folder.path.name,
            project=os.environ.get("WANDB_PROJECT") or "tenure",
            resume="allow",
            settings=wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True),
        )
        run.define_metric("*", step_metric="step")
        own_folder = Path(run.dir).parent
        self.mark = Mark(len(identity.get("rewinds", ())))
        if run.offline:
            for earlier in own_folder.parent.glob(f"offline-run-*-{run.id}"):
                if earlier != own_folder:
                    shutil.rmtree(earlier)
        elif run.step:
            rewinds, step = divmod(run.step - 1, _REWIND_SPAN)
            self.mark = Mark(rewinds, step, phase=len(PHASES))

    def rewind(self, mark: Mark) -> None:
        if self._run.offline:  # Nothing can be taken out of its file.
            self._run.finish()
            self._open()
        else:
            self.mark = mark

    def send(self, rows: list[Row], mark: Mark) -> None:
        offset = 0 if self._run.offline else mark.rewinds * _REWIND_SPAN
        for (step, _), logged in rows:
            self._run.log({**logged, "step": step}, step=offset + step)

    def close(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))
