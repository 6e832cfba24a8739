"""Wrong input gets one clear message, and exit status 2, before any training."""

import pytest

from harness import Lab, wait_for

pytestmark = pytest.mark.preloaded
JOB = "import tenure\njob = tenure.Job(train=print, data={}, batch_size=4, steps=1)\n"


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (None, (), "there is no job file job.py"),
        ("", ("--workers", 0), "Invalid value for '--workers'"),
        ("", ("--steps", 1.5), "Invalid value for '--steps'"),
        ("", ("stray",), "own arguments go after --"),
        ("def train(run:\n", (), "job.py raised SyntaxError"),
        (JOB.format("[1]").replace("job =", "other ="), ("--inline",), "job.py:other"),
        (JOB.format("lambda: open('absent')"), (), "building the dataset raised FileNotFound"),
        (JOB.format("range(9)"), ("--slots", 10**13), "TiB needed"),
    ],
    ids=["missing", "zero", "fraction", "stray", "broken", "no job", "no data", "no memory"],
)
def test_the_command_exits_2_with_one_message(tmp_path, source, arguments, message):
    with Lab(tmp_path) as lab:
        if source is not None:
            lab.write(source)
        output = lab.tenure("start", "job.py", *arguments, expect=2).stdout
        assert message in output.splitlines()[-1]
        assert output.count("tenure: ") <= 1
        assert not any(f"/tenure/{folder}/" in output for folder in ("actors", "job", "data"))
        assert not lab.events("started")
        wait_for(lambda: not lab.processes(), 5)
