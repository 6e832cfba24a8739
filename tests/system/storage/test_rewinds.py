"""Rewinds and skips end with the bits of a run whose own loop has passed over those steps."""

import json
import shutil
import subprocess

import pytest
import torch
from cluster import Hosts
from spiky_runs import (
    SPIKY,
    contents,
    kept,
    open_gate,
    pause_at,
    reach_gate,
    reference,
    seen,
    state,
)

from harness import Lab, read_lines, same_bits, wait_for

pytestmark = pytest.mark.preloaded
SKIPPING = "--pass-over 10 11"
slow = pytest.mark.slow


def assert_as(lab, *settings):
    expected, metrics = reference(*settings)
    assert same_bits(state(lab), expected)
    assert lab.metrics() == metrics


def listed(lab, step):
    """The step's samples. What the job prints as it is imported comes before them."""
    return json.loads(lab.tenure("samples", step, "--json").stdout)


def indices(samples):
    return [100 * each.get("lane", 0) + each["index"] for each in samples]


@pytest.mark.parametrize(
    ("ranks", "kind"),
    [
        (2, "streamed"),
        pytest.param(1, "plain", marks=slow),
        pytest.param(2, "bundles", marks=slow),
        pytest.param(2, "sharded", marks=[slow, pytest.mark.sharded]),
    ],
)
def test_a_live_rewind_with_a_skip_holds_through_kills_and_a_resume(tmp_path, ranks, kind):
    start = SPIKY, "--ranks", ranks, "--", "--kind", kind, "--gates", 16, "--kills", 7, 12
    with Lab(tmp_path) as lab:
        lab.start(*start)
        reached = pause_at(lab, 16)
        before = seen(10, lab)
        (lab.path / "armed").touch()
        said = lab.tenure("rewind", 8, "--skip", "10-11").stdout
        assert "back at the end of step 8" in said and "10-11 will be skipped" in said
        assert lab.until(lambda now: now["state"] == "paused")["step"] == 8
        assert (lab.path / "fired-7").exists()
        assert reached in {int(path.stem[5:]) for path in lab.dir.glob("rewound-1/*")}
        assert max(row["step"] for row in lab.metrics()) == 8
        assert (
            max(row["step"] for row in read_lines(lab.dir / "metrics-superseded.jsonl")) == reached
        )
        wait_for(lambda: 8 in kept(lab))
        lab.process.kill()
        lab.finish(-9)
        assert "not exact" not in lab.output + lab.tenure("start", *start).stdout
        assert (lab.path / "fired-12").exists()
        assert_as(lab, f"--ranks {ranks}", f"--kind {kind} {SKIPPING}")
        assert [event["step"] for event in lab.events("skipped")][:2] == [10, 11]
        assert indices(lab.events("skipped")[0]["samples"]) == before == indices(listed(lab, 10))
        assert indices(listed(lab, 23)) == seen(23, lab)


@pytest.mark.slow
def test_an_ended_run_is_replayed_under_the_code_and_split_that_each_step_had(tmp_path):
    with Lab(tmp_path) as lab:
        job = lab.write(SPIKY.read_text())
        lab.env["A_SECRET"] = "hunter2-in-the-environment"
        git = ["git", "-C", lab.path, "-c", "user.name=t", "-c", "user.email=t@example.com"]
        for command in ("init -q", "add job.py", "commit -qm job"):
            subprocess.run([*git, *command.split()], check=True)
        lab.start(job, "--policy", "keep_last=1", "--", "--gates", 3)
        pause_at(lab, 3)
        lab.write(SPIKY.read_text().replace("SCALE = 1.0", "SCALE = 3.0"))
        lab.tenure("replace", "--ranks", 2, "--microbatch", 1)
        lab.tenure("resume")
        lab.finish()
        end, metrics = state(lab), lab.metrics()
        records = [
            json.loads(path.read_text())
            for path in lab.dir.glob("provenance/?" + "?" * 31 + ".json")
        ]
        commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
        assert sorted(each["generation"] for each in records) == [1, 2]
        assert {each["git_commit"] for each in records} == {commit}
        assert records[0]["packages"]["torch"].startswith(torch.__version__.partition("+")[0])
        assert not any(b"hunter2" in path.read_bytes() for path in contents(lab.dir))

        job.write_text("this is no longer the code that ran")
        said = lab.tenure("rewind", 14).stdout
        assert "by replay from 0" in said and "not exact" not in said
        assert kept(lab) == [14] and lab.client.status()["step"] == 14
        lab.write(SPIKY.read_text().replace("SCALE = 1.0", "SCALE = 3.0"))
        lab.tenure("start", job, "--ranks", 2, "--microbatch", 1, "--continue")
        assert same_bits(state(lab), end) and lab.metrics() == metrics


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("spiked")) as lab:
        options = "--policy", "loss_limit=100", "--microbatch", 2
        lab.said = lab.tenure("start", SPIKY, *options, "--", "--spikes", 9, expect=1).stdout
        yield lab


def test_a_loss_over_the_limit_is_tried_twice_and_names_its_samples(spiked):
    failures = spiked.events("failure")
    assert [each["step"] for each in failures] == [9, 9]
    # Standard output has the JSON alone, though the job prints as it is imported.
    samples = subprocess.check_output(spiked.argv("samples", 9, "--json"), env=spiked.env)
    named = ", ".join(str(each["index"]) for each in json.loads(samples))
    assert f"dataset indices {named} (see `tenure samples 9`)" in spiked.said


def test_samples_and_replay_give_the_step_again_and_change_nothing(spiked):
    before = contents(spiked.dir)
    spiked.tenure("samples", 7, "--save", "batch.pt")
    x, index = torch.load(spiked.path / "batch.pt")
    (row,) = (row for row in spiked.metrics() if (row["step"], row["phase"]) == (7, "train"))
    assert index.tolist() == seen(7, spiked)
    assert x.sum().item() / 2 == pytest.approx(row["total"])
    assert f"loss {row['loss']!r}, as in the run" in spiked.tenure("replay", 7).stdout
    keys = "p 'stopped', step.number\nc\nq\n"
    said = spiked.tenure("replay", 9, "--pdb", input=keys, expect=1).stdout
    assert "('stopped', 9)" in said and "LossLimitExceeded" in said
    assert contents(spiked.dir) == before


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("rewind 30", 1, "only reached step 8"),
        ("replay 30", 1, "only reached step 8"),
        ("rewind 4 --skip 9-5", 2, "such as 209-215"),
        ("samples 3 --save nowhere/batch.pt", 2, "there is no folder"),
    ],
)
def test_what_cannot_be_done_is_refused(spiked, command, status, words):
    assert words in spiked.tenure(*command.split(), expect=status).stdout


def test_bad_losses_are_skipped_up_to_the_retries_in_a_row(tmp_path):
    policy = "--policy", "loss_limit=100", "--policy", "on_bad_loss=skip", "--policy", "retries=2"
    arguments = "--", "--kind", "streamed", "--spikes", 10, 11
    with Lab(tmp_path) as lab:
        said = lab.tenure("start", SPIKY, "--ranks", 2, *policy, *arguments, 21, 22, 23, expect=1)
        assert "failed in step 23" in said.stdout
        assert [event["step"] for event in lab.events("skipped")] == [10, 11, 21, 22]
        assert lab.checkpoint()["tenure"]["skips"]["bad"][:2] == [10, 11]
        lab.tenure("rewind", 20)
        lab.tenure("start", SPIKY, "--ranks", 2, "--continue", *policy, *arguments)
        assert_as(lab, "--ranks 2", f"--kind streamed {SKIPPING}")


@slow
def test_a_held_run_is_cured_by_a_skip_and_new_code_that_only_spikes_is_rolled_back(tmp_path):
    with Lab(tmp_path) as lab:
        lab.start(SPIKY, "--hold", "--policy", "loss_limit=100", "--", "--spikes", 10, 11)
        lab.until(lambda now: now["state"] == "held")
        skip = "--policy", "on_bad_loss=skip"
        lab.tenure("replace", *skip, "--", "--spikes", *range(25), expect=1)
        lab.tenure("rewind", 9, "--skip", "10-11")
        lab.finish()
        assert_as(lab, "--ranks 1", f"--kind plain {SKIPPING}")


@slow
def test_a_supervisor_that_dies_in_the_replay_finishes_it_at_the_next_start(tmp_path):
    with Lab(tmp_path) as lab:
        lab.start(SPIKY, "--policy", "keep_last=1", "--", "--gates", 3, 16)
        open_gate(lab, 3)
        pause_at(lab, 16)
        wait_for(lambda: kept(lab) == [15])  # So the replay has to begin at step 0.
        for name in ("at-3", "open-3"):
            (lab.path / name).unlink()
        rewinding = lab.client.rewind(9, ["10-11"])
        reach_gate(lab, 3)
        assert "a rewind is under way" in lab.tenure("replace", expect=1).stdout
        lab.process.kill()
        lab.finish(-9)
        del rewinding
        open_gate(lab, 3)
        assert "back at the end of step 9" in lab.tenure("start", SPIKY, "--continue").stdout
        assert_as(lab, "--ranks 1", f"--kind plain {SKIPPING}")


@slow
def test_a_replay_that_cannot_be_as_it_was_says_so_and_loses_nothing(tmp_path):
    source = SPIKY.read_text().replace("SCALE = 1.0", "SCALE = float(open('scale.txt').read())")
    with Lab(tmp_path) as lab:
        job, scale = lab.write(source), lab.write("1", "scale.txt")
        lab.tenure("start", job)
        scale.write_text("2")
        shutil.rmtree(lab.dir / "file-records")  # A run that comes from a mirror has none.
        assert "scale.txt, which has changed" in lab.tenure("rewind", 18, expect=2).stdout
        assert kept(lab) == [15, 20, 24] and lab.metrics()[-1]["step"] == 24
        scale.write_text("1")
        for path in lab.dir.glob("provenance/sources/*job.py"):
            shutil.copy(path, tmp_path / "copy")
            path.write_text("edited")
            assert "has been changed" in lab.tenure("rewind", 18, expect=2).stdout
            shutil.copy(tmp_path / "copy", path)
        rows = lab.metrics()
        rows[[row["step"] for row in rows].index(17)]["loss"] += 1
        (lab.dir / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        assert "the replay is not exact: loss was" in lab.tenure("rewind", 18).stdout


@pytest.mark.hosts
@pytest.mark.parametrize(
    "kind", ["streamed", pytest.param("streamed+sharded", marks=pytest.mark.sharded)]
)
@slow
def test_several_hosts_go_back_together_live_or_at_their_next_start(tmp_path, kind):
    def start(hosts, *arguments):
        for lab in hosts.labs:
            lab.dir = hosts[0].dir / "node-1" if lab is hosts[1] and "sharded" in kind else lab.dir
        hosts.start_all("--continue", "--", "--kind", kind, *arguments, job=SPIKY)

    with Hosts(tmp_path / "calm", 2) as calm:
        start(calm, *SKIPPING.split(), 14)
        calm.finish()
        expected = state(calm[0]), calm[0].metrics()
    with Hosts(tmp_path, 2) as hosts:
        start(hosts, "--gates", 16)
        pause_at(hosts[0], 16, hosts[1])
        hosts[1].tenure("replace", "--", "--kind", kind, "--pace", 0.001)
        hosts[1].tenure("rewind", 8, "--skip", "10-11")
        hosts[0].tenure("resume")
        hosts.finish()
        assert "next start" in hosts[0].tenure("rewind", 13, "--skip", 14).stdout
        start(hosts)
        assert "not exact" not in "".join(hosts.finish())
        assert same_bits(state(hosts[0]), expected[0])
        assert hosts[0].metrics() == hosts[1].metrics() == expected[1]
        assert indices(listed(hosts[0], 19)) == seen(19, *hosts.labs)


def test_checkpoints_stay_for_the_reasons_that_are_listed(tmp_path):
    policy = "keep_last=1", "keep_every=9", "keep_best=accuracy,max,2"
    flags = [word for each in policy for word in ("--policy", each)]
    with Lab(tmp_path) as lab:
        lab.tenure("start", SPIKY, *flags, "--steps", 10)
        lab.tenure("start", SPIKY, *flags)
        rows = json.loads(lab.tenure("checkpoints", "--json").stdout)
        reasons = {24: ["last"], 18: ["every"], 12: ["best"], 9: ["every"], 8: ["best"]}
        assert {row["step"]: row["reasons"] for row in rows} == reasons
        assert kept(lab) == sorted(reasons)
        assert "best accuracy (0.9)" in lab.tenure("checkpoints").stdout
