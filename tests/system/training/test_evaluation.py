"""The evaluation contract, in eight slots, with a kill in one phase and at the end of another."""

from collections import Counter

import pytest
from devices import on_cpu, on_cuda, records, run_job


@pytest.fixture(scope="module", params=[on_cpu(4), on_cpu(1), on_cuda(1), on_cuda(2)])
def lab(request, tmp_path_factory):
    lab = run_job(tmp_path_factory, "evaluations", request.param)
    assert [(f["step"], f["phase"]) for f in lab.events("failure")] == [
        (3, "evaluation"),
        (9, "evaluation"),
    ]
    return lab


@pytest.fixture
def phases(lab):
    found = records(lab, "phases")
    assert {(p["step"], p["rank"]) for p in found} == {
        (step, rank) for step in (0, 3, 9, 10) for rank in range(lab.ranks)
    }
    return found


def test_phases_come_first_after_each_epoch_and_after_a_stop(lab):
    assert lab.checkpoint()["run_state"]["evaluations"] == [0, 3, 6, 9, 10]
    assert lab.metrics() == [
        {"step": step, "phase": "evaluation", "count": 11} for step in (0, 3, 9, 10)
    ]


def test_each_sample_counts_once_even_when_ranks_have_no_group(phases):
    for phase in phases:
        assert phase["sizes"] == {"eleven": 11, "one": 1, "large": 200}
        assert [row["ids"] for row in phase["rows"]] == [list(range(8)), [8, 9, 10]]
        assert (phase["one"], phase["again"]) == ([1], [8, 3])


def test_a_set_much_larger_than_the_slots_comes_whole_and_in_order(phases):
    assert all(phase["large"] == list(range(200)) for phase in phases)


def test_every_rank_gets_the_same_rows_on_its_own_device(lab, phases):
    by_step = {phase["step"]: phase["rows"] for phase in phases}
    for phase in phases:
        assert phase["rows"] == by_step[phase["step"]]
        assert phase["rows"][1]["picture"] == [16, 18, 20]
        assert phase["devices"] == ["cpu" if lab.device == "cpu" else f"cuda:{phase['rank']}"]


def test_a_map_runs_in_eval_mode_with_rank_0s_buffers_and_puts_all_back(phases):
    for phase in phases:
        assert [(row["busy"], row["mark"]) for row in phase["rows"]] == [(False, 10)] * 2
        assert phase["modes"] == [True, True, False, True, False]
        assert phase["mark"] == 10 + phase["rank"]


def test_finished_rows_survive_a_kill(lab):
    calls = Counter((call["step"], call["first"]) for call in records(lab, "calls"))
    assert len(calls) == 4 * 25
    repeated = [key for key, count in calls.items() if count > 1]
    assert len(repeated) < lab.ranks  # A peer may have been killed in mid-group.
    assert all(step == 3 for step, _ in repeated)


def test_a_plateau_scheduler_steps_exactly_once_per_phase(lab):
    saved = lab.checkpoint()["state"]
    assert saved["plateau"]["last_epoch"] == 5
    assert saved["optimizer"]["param_groups"][0]["lr"] == 0.5**4


def test_the_same_workers_serve_every_phase(lab):
    assert len(set((lab.path / "loaders").read_text().split())) <= 2
