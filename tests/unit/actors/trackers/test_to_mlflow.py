"""The MLflow writer, against a real database."""

import pytest
import trackers

from harness import Lab
from tenure.actors.trackers.actor import Mark
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.metrics import Row


def test_mlflow_gets_no_metric_twice_after_a_death_between_two_calls(tmp_path, monkeypatch):
    with Lab(tmp_path) as lab:
        trackers.prepare(lab)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", lab.env["MLFLOW_TRACKING_URI"])
        from tenure.actors.trackers.to_mlflow import MlflowWriter

        folder = RunFolder(lab.path)
        folder.write_record({"id": "abc"})
        rows = [Row((step, 1), {"loss": float(step), "top-1 (%)": 0.5}) for step in range(1, 7)]
        dying = MlflowWriter(folder)
        monkeypatch.setattr(dying, "_record_mark", lambda mark: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dying.send(rows[:4], Mark(0, 4, 1))
        writer = MlflowWriter(folder)
        assert writer.mark == Mark()
        writer.send(rows[:2], Mark(0, 2, 1))
        writer.send(rows[2:], Mark(0, 6, 1))
        assert trackers.from_mlflow(lab, "loss") == [(step, step) for step in range(1, 7)]
        assert len(trackers.from_mlflow(lab, "top-1 ___")) == 6
