"""An MLflow run that has our ID in a tag. Another tag says how far it has got.

Before rows are sent, that tag gets their timestamp. If it still has one at the next start, the
metrics from that time on are looked up, and not sent again.
"""

import json
import os
import re
import time

from mlflow import MlflowClient
from mlflow.entities import Metric

from tenure.actors.trackers.actor import Mark
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.metrics import Row

_ID, _MARK = "tenure.id", "tenure.tracked"
_MOST_METRICS = 1000  # In one call, as MLflow's API has it.
_ENDINGS = {"completed": "FINISHED", "failed": "FAILED"}


class Sink:
    def __init__(self, folder: RunFolder) -> None:
        client = self._client = MlflowClient()
        experiment, ours = _experiment(client), folder.identity()["id"]
        found = client.search_runs([experiment], f"tags.`{_ID}` = '{ours}'")
        run = (
            found[0]
            if found
            else client.create_run(experiment, None, {_ID: ours}, folder.path.name)
        )
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        note = json.loads(run.data.tags.get(_MARK, "{}"))
        self.mark, self._since_ms = Mark(*note.get("mark", ())), note.get("since_ms")
        names = run.data.metrics if self._since_ms else ()
        sent = (each for name in names for each in client.get_metric_history(self._id, name))
        self._strays = {(m.key, m.step) for m in sent if m.timestamp >= self._since_ms}

    def rewind(self, mark: Mark) -> None:
        self._client.set_tag(self._id, f"tenure.rewind.{mark.rewinds}", f"after step {mark.step}")
        self._strays.clear()
        self._note(mark)

    def send(self, rows: list[Row], mark: Mark) -> None:
        now_ms = int(time.time() * 1000)
        self._since_ms = self._since_ms or now_ms
        self._client.set_tag(
            self._id, _MARK, json.dumps({"mark": self.mark, "since_ms": self._since_ms})
        )
        named = (
            (_key(name), value, row.place[0]) for row in rows for name, value in row.logged.items()
        )
        metrics = [
            Metric(key, value, now_ms, step)
            for key, value, step in named
            if (key, step) not in self._strays
        ]
        for start in range(0, len(metrics), _MOST_METRICS):
            self._client.log_batch(
                self._id, metrics[start : start + _MOST_METRICS], synchronous=True
            )
        self._note(mark)

    def close(self, state: str) -> None:
        self._client.set_terminated(self._id, _ENDINGS.get(state, "KILLED"))

    def _note(self, mark: Mark) -> None:
        self._strays = {(key, step) for key, step in self._strays if step >= mark.step}
        self.mark, self._since_ms = mark, self._since_ms if self._strays else None
        self._client.set_tag(
            self._id, _MARK, json.dumps({"mark": mark, "since_ms": self._since_ms})
        )


def _experiment(client: MlflowClient) -> str:
    if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return given
    if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
        return "0"  # MLflow's own "Default".
    found = client.get_experiment_by_name(name)
    return str(found.experiment_id if found else client.create_experiment(name))


def _key(name: str) -> str:
    """One name that MLflow refuses would keep all the others out too."""
    parts = re.sub(r"[^\w./ :-]", "_", name[:250]).split("/")
    return "/".join(part if part.strip(".") and part[:2] != ".." else f"_{part}" for part in parts)
