"""`metrics.jsonl` loses no row."""

from harness import read_lines
from tenure.supervisor.records.metrics import Metrics


def test_rows_that_could_not_be_written_follow_later(tmp_path):
    metrics = Metrics(lambda: tmp_path / "later" / "metrics.jsonl")
    for step in (1, 2):
        metrics.add(step, "train", {"loss": 1.0})
        metrics.flush()
        (tmp_path / "later").mkdir(exist_ok=True)
    assert [row["step"] for row in read_lines(tmp_path / "later" / "metrics.jsonl")] == [1, 2]
