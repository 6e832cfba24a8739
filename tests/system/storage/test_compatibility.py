"""What was released stays: its names, arguments, flags and JSON keys, and what it stored."""

import importlib
import json
import shutil

import pytest
import surface
import torch

import tenure
from harness import JOBS, ROOT, Lab, read_lines

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED = json.loads((FIXTURES / "released-surface.json").read_text())


def test_the_public_names_take_the_same_arguments():
    now = surface.names()
    for name, released in RELEASED["names"].items():
        by_position = [each for each in released if each[1].startswith("POSITIONAL")]
        assert [each[:2] for each in now[name][: len(by_position)]] == [e[:2] for e in by_position]
        present = {each[0]: each for each in now[name]}
        for parameter, _, default in released:
            assert default in ("required", present.pop(parameter)[2]), (name, parameter)
        assert all(default != "required" for _, _, default in present.values()), name


def test_a_pickle_finds_each_public_class_where_it_was():
    for name, module in json.loads((FIXTURES / "released-modules.json").read_text()).items():
        if name not in ("Run", "Step", "EvaluationPhase"):  # These cannot be pickled.
            assert getattr(importlib.import_module(module), name) is getattr(tenure, name)


def test_the_commands_take_the_same_flags():
    now = surface.flags()
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(now[command])


def keys(value, path=""):
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys(item, f"{path}.{name}")} | {
            path
        }
    return (
        {key for item in value for key in keys(item, path)} | {path}
        if type(value) is list
        else {path}
    )


@pytest.fixture(scope="module")
def continued(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("released")) as lab:
        shutil.copytree(FIXTURES / "released-run", lab.dir)
        assert lab.tenure("status").stdout.startswith("stopped")
        lab.said = lab.tenure("start", JOBS / "released.py", "--workers", 2).stdout
        yield lab


def test_a_released_run_continues_to_the_bits_that_it_would_have_reached(continued):
    (event,) = continued.events("resumed")
    # An older torch's scheduler has other keys than the one that made the checkpoint.
    assert event["step"] == 7 and (event["exact"] or torch.__version__ < "2.13")
    assert (FIXTURES / "released-weights.txt").read_text() in continued.said
    assert continued.metrics() == read_lines(FIXTURES / "released-metrics.jsonl")
    assert [cost.outcome for cost in continued.client.report().incarnations] == [
        "halted",
        "completed",
    ]


def test_the_status_and_the_report_keep_their_keys(continued):
    status = json.loads((FIXTURES / "released-run" / "status.json").read_text())
    del status["history"]
    varying = (".time_shares.", ".seconds.", ".helpers.", ".leases.")
    wanted = {key for key in keys(status) | {".live"} if not key.startswith(varying)}
    assert wanted <= keys(json.loads(continued.tenure("status", "--json").stdout))
    (cost,) = read_lines(FIXTURES / "released-run" / "reports.jsonl")
    assert cost.keys() <= read_lines(continued.dir / "reports.jsonl")[-1].keys()
