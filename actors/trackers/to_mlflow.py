"""This module sends metrics to MLflow, into a run that has our run's ID in a tag.

A second tag holds the mark. Sending rows and moving the mark are separate calls, and we may be
killed between them. So that tag first gets the timestamp of the rows. If it still has one at the
next start, the metrics from that time on are looked up, and are not sent again.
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

_ID_TAG, _MARK_TAG = "tenure.id", "tenure.tracked"
_MOST_METRICS = 1000  # In one call, as MLflow's API has it.
_ENDINGS = {"completed": "FINISHED", "failed": "FAILED"}


class MlflowWriter:
    """An `MlflowWriter` is the `MetricWriter` for MLflow. It marks a rewind with a tag."""

    def __init__(self, folder: RunFolder) -> None:
        client = self._client = MlflowClient()
        experiment, our_id = _experiment(client), folder.identity()["id"]
        if found := client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{our_id}'"):
            run = found[0]
        else:
            run = client.create_run(experiment, tags={_ID_TAG: our_id}, run_name=folder.path.name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        recorded = json.loads(run.data.tags.get(_MARK_TAG, "{}"))
        self.mark = Mark(*recorded.get("mark", ()))
        self._since_ms = recorded.get("since_ms")
        """The time from which metrics may have been sent that the mark does not cover."""
        self._already_sent: set[tuple[str, int]] = set()
        """The key and the step of each of those."""
        if self._since_ms:
            for name in run.data.metrics:
                for metric in client.get_metric_history(self._id, name):
                    if metric.timestamp >= self._since_ms:
                        self._already_sent.add((metric.key, metric.step))

    def rewind(self, mark: Mark) -> None:
        self._client.set_tag(self._id, f"tenure.rewind.{mark.rewinds}", f"after step {mark.step}")
        self._already_sent.clear()
        self._record_mark(mark)

    def send(self, rows: list[Row], mark: Mark) -> None:
        now_ms = int(time.time() * 1000)
        self._since_ms = self._since_ms or now_ms
        self._write_tag()
        metrics = []
        for (step, _), logged in rows:
            for name, value in logged.items():
                key = _valid_key(name)
                if (key, step) not in self._already_sent:
                    metrics.append(Metric(key, value, now_ms, step))
        for start in range(0, len(metrics), _MOST_METRICS):
            self._client.log_batch(
                self._id, metrics[start : start + _MOST_METRICS], synchronous=True
            )
        self._record_mark(mark)

    def close(self, state: str) -> None:
        self._client.set_terminated(self._id, _ENDINGS.get(state, "KILLED"))

    def _record_mark(self, mark: Mark) -> None:
        self._already_sent = {(key, step) for key, step in self._already_sent if step >= mark.step}
        self.mark = mark
        if not self._already_sent:
            self._since_ms = None
        self._write_tag()

    def _write_tag(self) -> None:
        text = json.dumps({"mark": self.mark, "since_ms": self._since_ms})
        self._client.set_tag(self._id, _MARK_TAG, text)


def _experiment(client: MlflowClient) -> str:
    """Returns the ID of the experiment that MLflow's variables name, and makes it if need be."""
    if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return given
    if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
        return "0"  # MLflow's own "Default".
    found = client.get_experiment_by_name(name)
    return str(found.experiment_id if found else client.create_experiment(name))


def _valid_key(name: str) -> str:
    """Returns a name that MLflow accepts, since one that it refuses would fail the whole call."""
    parts = re.sub(r"[^\w./ :-]", "_", name[:250]).split("/")
    return "/".join(part if part.strip(".") and part[:2] != ".." else f"_{part}" for part in parts)
