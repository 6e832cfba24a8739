"""A reader who types the commands of docs/tutorial.md gets what that page promises."""

import re

import pytest

from harness import ROOT, Lab

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
EPOCH_STEPS = 20


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", PAGE)


def train_for_an_epoch(lab):
    """Lets the run go on, as it does while a person reads."""
    since = lab.until(lambda status: status["state"] == "running")["step"]
    lab.until(lambda status: status["step"] > since + EPOCH_STEPS)


def test_the_page_shows_the_script_of_the_examples():
    assert blocks("python") == [(ROOT / "examples" / "train.py").read_text()]


@pytest.mark.preloaded
@pytest.mark.slow
def test_a_run_that_was_killed_changed_and_rewound_has_the_bits_of_plain_python(tmp_path):
    # test_demo.py tests the first block, which installs Tenure.
    _, run, status, kill, logs, checkpoint, change, tail, take_back, check, fork = blocks("sh")
    with Lab(tmp_path, "runs/first") as lab:
        lab.write(*blocks("python"), "train.py")
        lab.type_in(run)
        train_for_an_epoch(lab)
        pid = re.search(r"(?m)^consumer-0 .* running +(\d+)", lab.type_in(status))[1]
        lab.type_in(kill.replace("PID", pid))
        train_for_an_epoch(lab)
        assert "killed by SIGKILL" in lab.type_in(logs)
        assert [event["cause"] for event in lab.events("failure")] == ["killed by SIGKILL"]

        step = re.search(r"step-0*(\d+)", lab.type_in(checkpoint))[1]
        assert "0.003 → 3.0" in lab.type_in(change)
        train_for_an_epoch(lab)
        damaged = lab.type_in(tail).splitlines()[-1]
        lab.type_in(take_back.replace("STEP", step))
        assert damaged in "".join(f.read_text() for f in lab.dir.glob("rewound-1/**/log.txt"))
        train_for_an_epoch(lab)

        assert "log.txt and plain.txt are identical" in lab.type_in(check)
        log = (tmp_path / "log.txt").read_text().splitlines()
        assert len(log) > int(step) // EPOCH_STEPS
        assert damaged not in log
        assert lab.events("warning") == []

        assert "part at step 42" in lab.type_in(fork)
        assert (tmp_path / "log.txt").read_text().splitlines() == log
