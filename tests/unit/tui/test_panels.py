"""What the panels and curves show, and that they stay small however large the run is."""

import json
from pathlib import Path

import attrs
import pytest

from tenure.actors.ledger.machine import Ledger, Rules
from tenure.actors.ledger.protocol import FrontierReset, Load, Loaded, Parked, WorkerAdded
from tenure.actors.ledger.view import view
from tenure.supervisor.records.curve import Curve
from tenure.supervisor.records.metrics import Metrics, read_window
from tenure.tui import panels, slots, summary
from tenure.tui.choice import logged_curves

GIB = 1 << 30


def gpu(index):
    own = {"allocated_bytes": 20 * GIB, "reserved_bytes": 24 * GIB, "peak_bytes": 22 * GIB}
    sizes = {"total_bytes": 80 * GIB, "used_bytes": 40 * GIB, "run_bytes": 25 * GIB}
    return {"index": index, "uuid": f"GPU-{index}", "name": "H100", "consumers": [own], **sizes}


def test_the_gpu_panel_gives_each_figure_and_the_history():
    lines = panels.memory({"gpus": [gpu(0)]}, {"GPU-0": [0, 40 * GIB, 80 * GIB]}, 38, 3)
    assert [line.plain.strip() for line in lines] == [
        "GPU0 ███▒▒▒───── 40.0G/80.0G run 25.0G",
        "alloc 20.0G peak 22.0G reserved 24.0G",
        "▁▅█",
    ]


def test_eight_gpus_fit_three_rows_and_unknown_figures_are_not_invented():
    lines = panels.memory({"gpus": [gpu(index) for index in range(8)]}, {}, 38, 3)
    assert len(lines) == 3
    assert all(line.cell_len <= 38 for line in lines)
    assert "7:40/80G" in lines[2].plain
    unknown = gpu(0) | {"run_bytes": None, "consumers": []}
    first, second = panels.memory({"gpus": [unknown]}, {}, 38, 2)
    assert first.plain.endswith("run -")
    assert second.plain.strip() == "alloc - peak - reserved -"


def test_the_map_has_one_cell_per_slot_with_a_glyph_per_state_and_the_marks_in_place():
    spans = [("retained", 2), ("leased", 2), ("ready", 1), ("loading", 1), ("evaluation", 1)]
    ring = {"total": 9, "map": [*spans, ("free", 2)], "mark": 10, "frontier": 12, "limit": 16}
    assert [row.plain for row in slots.slot_map(ring, 40, 2)] == ["[▪▪┃●●■○]◆··"]


def test_a_huge_run_has_a_small_status_and_a_map_that_fits():
    ledger = Ledger(Rules(ids_per_step=64, slots=100_000, ahead=100_000))
    commands = ledger.handle(FrontierReset(1, 0, 10**6, 10**6))
    for worker in range(1000):
        commands += ledger.handle(WorkerAdded(worker)) + ledger.handle(Parked(worker, False))
    for load in commands[:2000:2]:  # Loading and ready slots alternate.
        assert isinstance(load, Load)
        ledger.handle(Loaded(load.worker, 0.001))
    seen = view(ledger, 0.0)
    assert len(json.dumps(attrs.asdict(seen))) < 5000
    assert sum(count for _, count in seen.spans) == 100_000
    ring = {"total": 100_000, "map": seen.spans, "mark": 0, "frontier": 0, "limit": seen.limit}
    rows = slots.slot_map(ring, 78, 2)
    assert len(rows) == 2
    assert max(row.cell_len for row in rows) == 78
    assert rows[0].plain.startswith("[┃○")


def test_a_curve_of_a_million_steps_has_few_points_and_keeps_its_shape():
    curve = Curve()
    for step in range(1, 1_000_001):
        curve.add(step, step)
    points = curve.points()
    assert 128 <= len(points) <= 256
    assert points[-1][0] == 1_000_000
    assert all(0 <= step - value <= 4096 for step, value in points)


def test_a_spike_keeps_its_height_and_its_step_in_a_long_curve(tmp_path):
    metrics = Metrics(lambda: tmp_path / "metrics.jsonl")
    for step in range(1, 50_001):
        metrics.add(step, "train", {"loss": {20_909: 77.0, 30_000: -3.0}.get(step, 1 / step)})
    metrics.flush()
    extremes = metrics.curves["loss"].extremes()
    assert {(20_909, 77.0), (30_000, -3.0)} < set(extremes) and len(extremes) <= 512
    for first in (1, 2, 20_905, 49_995):
        window = read_window(tmp_path / "metrics.jsonl", "loss", first, first + 5)
        assert [step for step, _ in window] == list(range(first, first + 6))


def test_a_failure_stays_readable_above_any_number_of_routine_events():
    cause = "rank 0 failed in step 209 (forward): ValueError: " + "a long story " * 5 + "the end"
    saves = [{"time": at, "event": "checkpoint", "message": f"saved {at}"} for at in range(1, 41)]
    status = {"events": saves, "troubles": [{"time": 0, "event": "failure", "message": cause}]}
    lines = [line.plain[9:] for line in panels.events(status, 78, 3)]
    assert [" ".join(lines[:2]), *lines[2:]] == [cause, "saved 40"]


@pytest.fixture
def status():
    """The status of a large run that is going well."""
    stored = Path(__file__).parents[2] / "fixtures" / "released-run" / "status.json"
    status = json.loads(stored.read_text())
    lease = {"holder": "consumer-0", "kind": "training", "first": 10**9, "count": 64, "readers": 1}
    return status | {
        "state": "running",
        "step": 12_345_678,
        "total_steps": 100_000_000,
        "generation": 12,
        "samples_per_s": 123_456.0,
        "left_s": 10**6,
        "phase": "training",
        "bottleneck": "waiting for data 60% of the time: " + "try more workers " * 4 + "at once",
        "time_shares": {"training": 1.0},
        "slots": status["slots"] | {"frontier": 10**9, "mark": 10**9, "limit": 10**9 + 64},
        "leases": [lease | {"age_s": 0.5}],
        "gpus": [gpu(index) for index in range(8)],
    }


def test_at_80_columns_nothing_is_cut_and_the_summary_keeps_all_in_view(status):
    header, calm = panels.header(status, [], 78), summary.lines(status, 78)
    assert all(line.cell_len <= 78 for line in (*header, *calm))
    assert "123,456 samples/s" in header[1].plain and header[1].plain.count(" ago") >= 1
    assert "at once" in header[-1].plain
    for words in ("Slots", "frontier 1,000,000,000", "Leases 1", "40.0G/80.0G fullest of 8"):
        assert words in "".join(line.plain for line in calm)
    narrow = [*panels.leases(status, 34, 2), *panels.memory({"gpus": [gpu(0)]}, {}, 34, 2)]
    assert all(line.cell_len <= 34 for line in narrow)


def test_the_details_open_when_data_is_short_or_something_has_just_failed(status):
    def failed(ago_s):
        return {"troubles": [{"time": status["time"] - ago_s}]}

    assert not summary.needs_details(status | failed(600))
    for trouble in (failed(5), {"time_shares": {"waiting": 0.3}}, {"state": "held"}):
        assert summary.needs_details(status | trouble)


@pytest.mark.parametrize(
    ("dense", "rare", "expected"),
    [
        ("lr aux_loss loss", "accuracy held_out_loss", "loss held_out_loss lr aux_loss accuracy"),
        (
            "epoch loss",
            "eval_runtime eval_f1 eval_loss",
            "loss eval_loss eval_f1 eval_runtime epoch",
        ),
        ("train/loss val_loss_step", "val_loss_epoch", "train/loss val_loss_step val_loss_epoch"),
        ("epoch reward", "eval_reward", "reward eval_reward epoch"),
    ],
)
def test_the_loss_comes_first_and_the_evaluations_loss_beside_it(dense, rare, expected):
    curves = {name: [(1, 1.0)] * 9 for name in dense.split()}
    curves |= {name: [(1, 1.0)] for name in rare.split()}
    assert list(logged_curves({"curves": curves})) == expected.split()
