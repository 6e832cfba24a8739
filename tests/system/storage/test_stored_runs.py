"""Runs that an earlier version stopped go on with the seeds and settings that they recorded."""

import json
import shutil

import pytest
import torch
from framework_runs import WITH_FRAMEWORKS
from script_runs import edit
from spiky_runs import kept

from harness import JOBS, ROOT, Lab, read_lines

pytestmark = pytest.mark.preloaded
FIXTURES = ROOT / "tests" / "fixtures"
STORED = FIXTURES / "stored"


def unpack(lab, name):
    """Returns the last line that the job prints when nothing interrupts it."""
    shutil.copytree(STORED / name / "run", lab.dir)
    shutil.copy(STORED / name / "job.py", lab.path)
    return (STORED / name / "result.txt").read_text()


@pytest.mark.parametrize("name", ["streamed", pytest.param("sharded", marks=pytest.mark.sharded)])
def test_it_reaches_the_bits_that_it_would_have_reached(tmp_path, name):
    with Lab(tmp_path) as lab:
        result = unpack(lab, name)
        assert result in lab.tenure("start", "job.py").stdout
        assert lab.events("resumed")[0]["step"] == 7
        assert lab.metrics() == read_lines(STORED / name / "metrics.jsonl")


@WITH_FRAMEWORKS
@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_a_script_goes_on_by_its_frameworks_own_resume(tmp_path, name):
    """The script is edited to take no gradient, so its result follows from the checkpoint."""
    with Lab(tmp_path) as lab:
        unpack(lab, name)
        stored = lab.checkpoint()["state"]
        edit(lab.path / "job.py", "torch.randint(3, x.shape)", "0")
        assert "not exact" in lab.tenure("run", "job.py").stdout
        assert lab.events("resumed")[0]["step"] == 7 and lab.events("completed")[-1]["step"] == 12
        state, weight = lab.checkpoint()["state"], stored["model"]["weight"]
        if name == "trainer":
            history = state["trainer"]["state"]["log_history"]
            assert history[:7] == stored["variables"]["state.log_history"][1]
            assert [row["epoch"] for row in history[7:]] == [2, 2.25, 2.5, 2.75, 3]
        else:
            weight -= stored["optimizer"]["state"][0]["momentum_buffer"] * (1 - 0.5**5) / 64
        assert torch.equal(state["model"]["weight"], weight)


def test_it_keeps_its_arguments_its_checkpoints_and_its_past(tmp_path):
    with Lab(tmp_path) as lab:
        result = unpack(lab, "indexed")
        assert (
            "`11` there and `12` here" in lab.tenure("start", "job.py", "--", 12, expect=2).stdout
        )
        assert result in lab.tenure("start", "job.py", "--", 11).stdout
        assert {2, 4, 6} <= set(kept(lab))  # Its `--policy keep_every=2` was not given again.
        assert len(json.loads(lab.tenure("samples", 3, "--json").stdout)) == 4
        assert result in lab.tenure("fork", 4, "fork", "--job", "job.py").stdout
        assert "by replay from 2" in lab.tenure("rewind", 3).stdout
        said = lab.tenure("start", "job.py", "--", 11).stdout
        assert result in said and "not exact" not in said
        assert lab.metrics() == read_lines(STORED / "indexed" / "metrics.jsonl")


@pytest.mark.parametrize("how", ["--from", "--from --inline", "without run.json"])
@pytest.mark.slow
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


def keys(value, path=""):
    """The dotted path of every key in a JSON value. The items of a list share their list's."""
    found = {path}
    if isinstance(value, dict):
        for name, item in value.items():
            found |= keys(item, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            found |= keys(item, path)
    return found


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


def test_a_version_1_checkpoint_can_be_continued(tmp_path):
    with Lab(tmp_path) as lab:
        (lab.dir / "checkpoints").mkdir(parents=True)
        file = lab.dir / "checkpoints" / "step-000000003.pt"
        shutil.copy(FIXTURES / "version-1.pt", file)
        lab.tenure("start", JOBS / "version_1.py", "--steps", 6)
        (event,) = lab.events("resumed")
        # An older torch's scheduler has other keys than the one that made the checkpoint.
        assert event["step"] == 3 and (event["exact"] or torch.__version__ < "2.13")
        saved = lab.checkpoint()
        assert saved["run_state"]["steps"] == [1, 2, 3, 4, 5, 6]
        assert saved["state"]["model"]["weight"].item() == pytest.approx(1.0193347, rel=1e-5)


@pytest.mark.parametrize("name", ["version-3-changes", "version-4"])
def test_all_that_a_stored_checkpoint_holds_comes_back(tmp_path, name):
    """Each folder has a job, its checkpoint of step 3, and its result without a stop.

    Commit 691b847 wrote the first. None of these files may ever change.
    """
    with Lab(tmp_path) as lab:
        (lab.dir / "checkpoints").mkdir(parents=True)
        shutil.copy(FIXTURES / name / "step-000000003.pt", lab.dir / "checkpoints")
        lab.tenure("start", shutil.copy(FIXTURES / name / "job.py", lab.path))
        (event,) = lab.events("resumed")
        assert (event["step"], event["doubts"]) == (3, [])
        assert (lab.dir / "result").read_text() == (FIXTURES / name / "result.txt").read_text()


def test_a_released_run_goes_back_only_to_its_checkpoints(tmp_path):
    with Lab(tmp_path) as lab:
        shutil.copytree(FIXTURES / "released-run", lab.dir)
        said = lab.tenure("rewind", 3, expect=2).stdout
        assert "no record of the code" in said and "the earliest after it that can be is 7" in said
        assert "one of the last 3" in lab.tenure("checkpoints").stdout
