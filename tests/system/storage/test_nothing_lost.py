"""What a run has stored is never lost: not by a rewind, a start, a mirror or an odd file name."""

import json
import os
import shutil
import stat

import pytest
import torch
from operating import advance, notes
from spiky_runs import kept, open_gate, reach_gate

from harness import JOBS, Lab, wait_for

pytestmark = pytest.mark.preloaded
JOB = JOBS / "traced.py"
ENDLESS = "--steps", 10**6


def trace(lab):
    """The weights after each step, as the step last left them."""
    return {int(step): weights for step, weights in notes(lab, "trace")}


def test_a_live_rewind_keeps_the_checkpoint_that_it_needs(tmp_path):
    with Lab(tmp_path) as lab:
        lab.start(JOB, *ENDLESS, "--policy", "keep_last=1", "--", "pace=0.02")
        advance(lab, 3)
        only = lab.client.checkpoint().wait()["step"]
        advance(lab, 3)
        assert lab.client.rewind(only).wait()["replayed"] == 0  # Its own save did not prune it.
        assert only in kept(lab)


@pytest.mark.slow
def test_a_run_that_is_back_at_its_from_file_has_a_copy_of_it(tmp_path):
    with Lab(tmp_path) as lab:
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.002, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        saved = {"net": model, "opt": optimizer, "lr": scheduler}
        torch.save({key: each.state_dict() for key, each in saved.items()}, tmp_path / "init.pt")
        lab.tenure("start", JOB, "--from", "init.pt", "--from-step", 10, "--advance-scheduler")
        wanted = trace(lab)

        shutil.rmtree(lab.dir / "checkpoints")  # As if it had been killed before its first.
        assert "continuing from step 10" in lab.tenure("start", JOB).stdout
        lab.tenure("rewind", 10)
        assert kept(lab) == [10]
        for name in ("init.pt", "trace"):
            (tmp_path / name).unlink()
        lab.tenure("start", JOB)
        assert trace(lab) == wanted and min(wanted) == 11

        shutil.rmtree(lab.dir / "checkpoints")
        assert "init.pt, is gone or changed" in lab.tenure("start", JOB, expect=2).stdout


@pytest.mark.parametrize(
    ("how", "back_to"), [("stop", 25), pytest.param("break", 10, marks=pytest.mark.slow)]
)
def test_a_rewind_passes_an_early_stop_that_was_extended(tmp_path, how, back_to):
    with Lab(tmp_path) as lab:
        lab.tenure("start", JOB, "--steps", 20, "--", f"{how}=10")
        extend = JOB, "--policy", "keep_last=1", "--policy", "checkpoint_every=15", "--continue"
        lab.start(*extend, *ENDLESS, "--", "gate=31", "pace=0.01")
        reach_gate(lab, 31)
        wait_for(lambda: kept(lab) == [30])
        wanted, rewinding = trace(lab), lab.client.rewind(back_to)
        lab.client.status()
        open_gate(lab, 31)
        assert rewinding.wait()["replayed"] == back_to
        lab.until(lambda status: status["step"] > 31)
        assert [step for step, _ in notes(lab, "trace")].count("30") == 2
        assert {step: trace(lab)[step] for step in wanted} == wanted


@pytest.mark.slow
def test_what_a_policy_has_kept_outlasts_that_policy(tmp_path):
    start = JOB, *ENDLESS, "--mirror", tmp_path / "mirror", "--", "pace=0.01"
    with Lab(tmp_path) as lab:
        lab.start(*start)
        advance(lab)
        lab.tenure("replace", "--policy", "keep_every=5", "--policy", "keep_last=1")
        wait_for(lambda: len(kept(lab)) > 4)
        lab.tenure("stop")
        lab.finish()
        promised = {step for step in kept(lab) if step % 5 == 0}
        said = lab.tenure("start", start[0], "--steps", max(kept(lab)) + 11, *start[3:]).stdout
        assert "going on with keep_last=1, keep_every=5" in said
        assert len({step for step in kept(lab) if step % 5 == 0} - promised) >= 2
        promised |= {step for step in kept(lab) if step % 5 == 0}
        later = "--steps", max(kept(lab)) + 3, "--policy", "keep_every=None"
        lab.tenure("start", start[0], *later, *start[3:])
        mirrored = {int(path.stem[5:]) for path in (tmp_path / "mirror").glob("checkpoints/*")}
        assert mirrored == set(kept(lab)) == promised | {later[1]}
        assert "kept by an earlier policy" in lab.tenure("checkpoints").stdout


@pytest.mark.slow
def test_a_stale_machine_leaves_the_mirror_to_the_one_that_has_taken_over(tmp_path):
    start = JOB, "--mirror", tmp_path / "mirror", "--policy", "checkpoint_every=5"
    with Lab(tmp_path / "old") as old, Lab(tmp_path / "new") as new:
        old.start(*start, "--", "gate=8")
        reach_gate(old, 8)
        wait_for(
            lambda: (
                '"5":' in "".join(each.read_text() for each in tmp_path.glob("mirror/mirror.json"))
            )
        )
        open_gate(new, 8)
        assert "continuing from step 5" in new.tenure("start", *start, "--", "gate=8").stdout
        before = {path: path.stat().st_mtime_ns for path in (tmp_path / "mirror").rglob("*")}
        open_gate(old, 8)
        assert "another machine has taken the run on" in old.finish()
        assert before == {
            path: path.stat().st_mtime_ns for path in (tmp_path / "mirror").rglob("*")
        }

        # The disk's checkpoints are all torn, and so is the mirror's newest.
        for path in (*new.dir.glob("checkpoints/*"), max(tmp_path.glob("mirror/checkpoints/*"))):
            path.write_bytes(bytes(path.stat().st_size))
        wanted, said = trace(new), new.tenure("start", *start, "--", "gate=8").stdout
        assert "continuing from step 35" in said and "--fresh" not in said
        assert trace(new) == wanted
        assert sorted(path.stem[-2:] for path in new.dir.glob("unreadable/*")) == ["35", "40"]


@pytest.mark.slow
def test_a_large_state_does_not_use_up_the_time_limit(tmp_path):
    source = """
        import time, torch, tenure
        def train(run):
            run.keep(weights=torch.zeros(50_000_000))
            for step in run.steps():
                time.sleep(0.1)
        job = tenure.Job(train=train, data=torch.ones(8), batch_size=4, steps=8, workers=1)
    """
    with Lab(tmp_path) as lab:
        lab.write('{"write_s": 86400}', "run/timings.json")  # A disk once hung for a day.
        assert "completed" in lab.tenure("start", lab.write(source), "--time-limit", "4m").stdout
        assert 0 < json.loads((lab.dir / "timings.json").read_text())["write_s"] < 240
        lab.tenure("start", "job.py", "--fresh", "--time-limit", "140s", "--steps", 30)
        assert len(lab.events("checkpoint")) == 2  # It has timed one early, and trained on.


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A run in a folder whose name is not UTF-8, which has logged the greatest numbers."""
    with Lab(tmp_path_factory.mktemp("odd"), os.fsdecode(b"caf\xe9")) as lab:
        lab.env["HUGE"] = "1.7e308"
        lab.tenure("start", JOB, "--steps", 600)
        yield lab


def test_a_folder_whose_name_is_not_utf_8_continues_and_exports(odd):
    assert "continuing from step 600" in odd.tenure("start", JOB, "--steps", 601).stdout
    odd.tenure("export", odd.dir / "model.safetensors")
    odd.tenure("start", JOB, "--run-dir", "other", "--from", odd.dir / "model.safetensors")


def test_the_greatest_numbers_can_be_drawn(odd):
    odd.env["COLUMNS"] = "200"
    assert "huge" in odd.tenure("top", "--once").stdout


def test_stray_files_and_mistyped_records_give_no_traceback(odd):
    for name in ("step-notes.txt", "step-000000001.pt.bak"):
        (odd.dir / "rewound-1").mkdir(exist_ok=True)
        (odd.dir / "rewound-1" / name).touch()
    assert len(json.loads(odd.tenure("checkpoints", "--json").stdout)) == len(kept(odd))
    whole = (odd.dir / "retention.json").read_text()
    for text in ('{"keep_last": "three"}', '{"keep_evry": 5}', '{"keep_last": 0}', "[1", "[]"):
        (odd.dir / "retention.json").write_text(text)
        (line,) = odd.tenure("checkpoints", expect=2).stdout.splitlines()
        assert "retention.json cannot be read" in line
    assert "retention.json cannot be read" in odd.tenure("start", JOB, expect=2).stdout
    (odd.dir / "retention.json").write_text(whole)


@pytest.mark.parametrize(
    "command",
    [
        ("start", "x" * 300),
        ("start", JOB, "--run-dir", "x" * 300),
        ("start", JOB, "--from", "x" * 300),
        ("status", "--run-dir", "x" * 300),
        ("export", "x" * 300),
        ("samples", 1, "--save", "x" * 300),
    ],
)
def test_a_name_that_is_too_long_is_said_to_be(odd, command):
    (line,) = odd.tenure(*command, expect=2).stdout.splitlines()
    assert "too long" in line


def test_a_link_is_written_through_and_a_pipe_is_left_alone(tmp_path):
    with Lab(tmp_path) as lab:
        os.mkfifo(tmp_path / "pipe")
        lab.write("private", "disk/real.pt").chmod(0o600)
        for name in ("real.pt", "real.safetensors"):
            (tmp_path / name).symlink_to(f"disk/{name}")
        lab.start(JOB, *ENDLESS, "--", "pace=0.02")
        advance(lab)
        lab.tenure("checkpoint", "--to", "real.pt")
        lab.tenure("checkpoint", "--to", longest := "x" * 252 + ".pt")
        assert "a pipe" in lab.tenure("checkpoint", "--to", "pipe", expect=1).stdout
        assert "a pipe" in lab.tenure("export", "pipe", expect=2).stdout
        lab.tenure("export", "real.safetensors")
    assert (tmp_path / "pipe").is_fifo() and (tmp_path / longest).stat().st_size
    assert (tmp_path / "real.pt").is_symlink() and (tmp_path / "real.safetensors").is_symlink()
    assert sorted(os.listdir(tmp_path / "disk")) == ["real.pt", "real.safetensors"]
    assert "model" in torch.load(tmp_path / "disk" / "real.pt")["state"]
    assert stat.S_IMODE((tmp_path / "disk" / "real.pt").stat().st_mode) == 0o600
