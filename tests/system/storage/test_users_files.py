"""The user's files come out as if the job had run once, whatever Tenure runs again."""

import os
import signal

import pytest
import safetensors.torch
import torch
from cluster import Hosts
from spiky_runs import pause_at

from harness import JOBS, Lab, wait_for

JOB = JOBS / "writing.py"
slow = pytest.mark.slow


def outputs(lab):
    """The contents and the time of each file in the job's only output folder."""
    (out,) = (lab.path / "out").iterdir()
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in out.iterdir()}


def assert_written(lab, rates, ranks=1):
    """Asserts that each step has been written once, with these rates."""
    (out,) = (lab.path / "out").iterdir()
    steps = range(1, len(rates) + 1)
    rows = [f"{step},{rate}" for step, rate in zip(steps, rates, strict=True)]
    for rank in range(ranks):
        assert (out / f"table-{rank}.csv").read_text().split() == ["step,rate", *rows]
    assert list(map(int, (out / "train.log").read_text().split())) == sorted([*steps] * ranks)
    assert list(map(int, (out / "steps.txt").read_text().split())) == [*steps]
    assert sorted(map(torch.load, out.glob("step-*.pt"))) == [*steps]
    return out


def kill_at(lab, step):
    wait_for((lab.path / f"at-{step}").exists)
    os.kill(lab.pids("consumer")[0], signal.SIGKILL)
    (lab.path / f"open-{step}").touch()


def test_through_a_kill_an_edit_a_rewind_and_the_commands_that_run_the_job(tmp_path):
    with Lab(tmp_path) as lab:
        lab.write("1", "rate.txt")
        lab.start(JOB, "--steps", 8, "--", 5)
        wait_for((lab.path / "at-5").exists)
        lab.write("2", "rate.txt")  # No restart may see this, and the next start must.
        kill_at(lab, 5)
        lab.finish()
        assert len(lab.events("recovered")) == 1
        assert_written(lab, [1.0] * 8)
        lab.tenure("start", JOB, "--steps", 12, "--", 5)
        out, complete = assert_written(lab, [1.0] * 8 + [2.0] * 4), outputs(lab)

        lab.tenure("start", JOB, "--steps", 12, "--", 5)
        lab.tenure("replay", 3)
        assert outputs(lab) == complete

        lab.tenure("rewind", 6)
        assert_written(lab, [1.0] * 6)
        aside = lab.dir / "rewound-1" / out.relative_to(tmp_path)
        later = complete.keys() - {f"step-{step}.pt" for step in range(1, 7)}
        assert {path.name: path.read_bytes() for path in aside.iterdir()} == {
            name: complete[name][0] for name in later
        }
        assert [path.name for path in lab.dir.glob("*.pt")] == ["at-4.pt"]
        assert (lab.dir / "rewound-1" / "at-12.pt").exists()
        assert len((tmp_path / "built").read_text().split()) == 1 and not lab.events("warning")


NUMBERING = """
import os, torch
model = torch.nn.Linear(1, 1)
optimizer, names = torch.optim.SGD(model.parameters(), lr=0.1), []
for step in range(1, 9):
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    os.makedirs("out", exist_ok=True)
    names.append(f"out/saved-{len(os.listdir('out'))}.pt")
    torch.save(step, names[-1])
print("saved", *names)
"""


def test_a_rewinds_replay_does_not_see_the_files_that_its_own_steps_once_made(tmp_path):
    with Lab(tmp_path) as lab:
        script = lab.write(NUMBERING, "numbering.py")
        wanted = " ".join(f"out/saved-{number}.pt" for number in range(8))
        assert wanted in lab.tenure("run", script).stdout
        lab.tenure("rewind", 5)
        assert wanted in lab.tenure("run", script).stdout
        assert list(map(torch.load, sorted(tmp_path.glob("out/*")))) == [*range(1, 9)]


@slow
def test_check_and_samples_write_nothing(tmp_path):
    with Lab(tmp_path) as lab:
        lab.write("1", "rate.txt")
        assert "ok: " in lab.tenure("check", JOB).stdout
        assert not (tmp_path / "out").exists() and not (tmp_path / "cache.pt").exists()
        lab.tenure("start", JOB, "--inline")
        complete = outputs(lab)
        (tmp_path / "cache.pt").unlink()
        lab.tenure("samples", 3)
        assert outputs(lab) == complete and not (tmp_path / "cache.pt").exists()


@slow
def test_warm_standbys_a_replacement_and_a_live_rewind_on_two_ranks(tmp_path):
    with Lab(tmp_path) as lab:
        lab.write("1", "rate.txt")
        lab.start(JOB, "--ranks", 2, "--standby", "warm", "--", 5, 8, 11)
        lab.until(lambda status: status["standby"] == "ready")
        helpers = lab.client.status()["helpers"]
        kill_at(lab, 5)
        wait_for((lab.path / "at-8").exists)
        assert set(lab.pids("consumer")) <= {helper["pid"] for helper in helpers}
        pause_at(lab, 8)
        assert_written(lab, [1.0] * 8, ranks=2)
        lab.write("2", "rate.txt")
        assert "rate.txt" in lab.tenure("replace").stdout
        lab.tenure("resume")
        wait_for((lab.path / "at-11").exists)
        rewinding = lab.client.rewind(9)
        lab.client.status()  # The supervisor has the request by the time that it answers this.
        (lab.path / "open-11").touch()
        rewinding.wait()
        lab.finish()
        out = assert_written(lab, [1.0] * 8 + [2.0] * 4, ranks=2)
        assert safetensors.torch.load_file(out / "last.st")["step"] == 12
        assert not lab.events("warning")


@slow
@pytest.mark.hosts
def test_each_host_takes_back_its_own_ranks_files(tmp_path):
    with Hosts(tmp_path, 2) as hosts:
        for lab in hosts.labs:
            lab.write("1", "rate.txt")
        hosts.start_all("--", 5, job=JOB)
        for lab in hosts.labs:
            wait_for((lab.path / "at-5").exists)
        hosts.kill(1)
        for lab in hosts.labs:
            (lab.path / "open-5").touch()
        hosts.start(1, "--", 5, job=JOB)
        hosts.finish()
        assert_written(hosts[0], [1.0] * 12)
        theirs = {name: text for name, (text, _) in outputs(hosts[1]).items()}
        assert theirs["table-1.csv"] == outputs(hosts[0])["table-0.csv"][0]
