"""Runs that an earlier version stopped go on with the seeds and settings that they recorded."""

import json
import shutil

import pytest
from spiky_runs import kept

from harness import ROOT, Lab, read_lines

STORED = ROOT / "tests" / "fixtures" / "stored"


def unpack(lab, name):
    """Returns the last line that the job prints when nothing interrupts it."""
    shutil.copytree(STORED / name / "run", lab.dir)
    shutil.copy(STORED / name / "job.py", lab.path)
    return (STORED / name / "result.txt").read_text()


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("streamed", "start"),
        pytest.param("sharded", "start", marks=pytest.mark.sharded),
        ("trainer", "run"),
        ("lightning", "run"),
    ],
)
def test_it_reaches_the_bits_that_it_would_have_reached(tmp_path, name, command):
    with Lab(tmp_path) as lab:
        result = unpack(lab, name)
        assert result in lab.tenure(command, "job.py").stdout
        assert lab.events("resumed")[0]["step"] == 7
        if command == "start":
            assert lab.metrics() == read_lines(STORED / name / "metrics.jsonl")


def test_it_keeps_its_arguments_its_checkpoints_and_its_past(tmp_path):
    with Lab(tmp_path) as lab:
        result = unpack(lab, "indexed")
        assert (
            "`11` there and `12` here" in lab.tenure("start", "job.py", "--", 12, expect=2).stdout
        )
        assert result in lab.tenure("start", "job.py", "--", 11).stdout
        assert {2, 4, 6} <= set(kept(lab))  # Its `--policy keep_every=2` was not given again.
        assert len(json.loads(lab.tenure("samples", 3, "--json").stdout)) == 4
        assert "by replay from 2" in lab.tenure("rewind", 3).stdout
        said = lab.tenure("start", "job.py", "--", 11).stdout
        assert result in said and "not exact" not in said
        assert lab.metrics() == read_lines(STORED / "indexed" / "metrics.jsonl")


@pytest.mark.parametrize("how", ["--from", "--from --inline", "without run.json"])
def test_its_checkpoint_alone_is_enough(tmp_path, how):
    with Lab(tmp_path) as lab:
        result = unpack(lab, "streamed")
        checkpoint = next(lab.dir.glob("checkpoints/*.pt")).rename(lab.path / "old.pt")
        shutil.rmtree(lab.dir)
        options = ["--from", checkpoint, *how.split()[1:]]
        if not how.startswith("--from"):
            (lab.dir / "checkpoints").mkdir(parents=True)
            checkpoint.rename(lab.dir / "checkpoints" / "step-000000007.pt")
            options = []
        assert result in lab.tenure("start", "job.py", *options).stdout
