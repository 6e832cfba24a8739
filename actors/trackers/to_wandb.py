"""A Weights & Biases run with the ID of ours.

Online, W&B says at which step a run goes on, and refuses earlier ones. So its own count jumps at a
rewind, and the charts go by `step`. Offline it can neither resume nor be read, so its folder is
written anew from `metrics.jsonl`.
"""

import os
import shutil
from pathlib import Path

import wandb

from tenure.actors.trackers.actor import Mark
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.metrics import PHASES, Row

_REWIND_SPAN = 10**9


class Sink:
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
        own = Path(run.dir).parent
        self.mark = Mark(len(identity.get("rewinds", ())))
        if run.offline:
            for earlier in own.parent.glob(f"offline-run-*-{run.id}"):
                if earlier != own:
                    shutil.rmtree(earlier)
        elif run.step:
            self.mark = Mark(*divmod(run.step - 1, _REWIND_SPAN), len(PHASES))

    def rewind(self, mark: Mark) -> None:
        if self._run.offline:  # Nothing can be taken out of its file.
            self._run.finish()
            self._open()
        else:
            self.mark = mark

    def send(self, rows: list[Row], mark: Mark) -> None:
        first = mark.rewinds * _REWIND_SPAN * (not self._run.offline)
        for (step, _), logged in rows:
            self._run.log({**logged, "step": step}, step=first + step)

    def close(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))
