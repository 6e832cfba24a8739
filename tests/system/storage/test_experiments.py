"""Other arguments are another experiment, and a run's first command stands for it as it is now."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from operating import advance, next_row

from harness import JOBS, Lab, read_lines

pytestmark = pytest.mark.preloaded
JOB = JOBS / "traced.py"


class WithoutRunDir(Lab):
    """A lab whose commands choose their run folder themselves."""

    def argv(self, command, *args):
        return [sys.executable, "-m", "tenure", command, *map(str, args)]


def rates(lab):
    found = {path.parent.name: read_lines(path) for path in lab.path.glob("runs/*/metrics.jsonl")}
    return {name: (len(rows), {row["rate"] for row in rows}) for name, rows in found.items()}


def test_each_start_of_a_sweep_takes_a_folder_and_finds_it_again(tmp_path):
    def start(rate, steps=3, expect=0):
        return lab.tenure(
            "start", JOB, "--steps", steps, "--", f"rate={rate}", expect=expect
        ).stdout

    with ThreadPoolExecutor(3) as pool, WithoutRunDir(tmp_path) as lab:
        assert "ValueError" in start("typo", expect=2)  # It takes no folder.
        said = list(pool.map(start, (0.1, 0.2, 0.3)))
        assert sum("so this is a new one, in runs/traced-" in each for each in said) == 2
        first = rates(lab)
        assert "traced" in first and sorted(first.values(), key=str) == [
            (3, {r}) for r in (0.1, 0.2, 0.3)
        ]
        name, (_, (rate,)) = max(first.items())
        again = start(rate, steps=5)
        assert "continuing from step 3" in again and "new one" not in again
        assert rates(lab) == first | {name: (5, {rate})}


def test_commands_take_a_runs_name_and_export_still_takes_an_objects(tmp_path):
    def exported(*options, expect=0):
        return lab.tenure("export", "out.pt", *options, expect=expect).stdout

    with WithoutRunDir(tmp_path) as lab:
        for name, steps in (("model", 1), ("baseline", 2), ("latest", 3)):
            said = lab.tenure("start", JOB, "--name", name, "--steps", steps, "--inline").stdout
            assert f"this run is named {name}, and its files are in runs/{name}" in said
        assert "step 2 to out.pt (the run baseline)" in exported("--name", "baseline")
        said = exported("--name", "model")
        assert "(model of the run latest)" in said and "both a run and an object" in said
        assert "(model of the run model)" in exported("--name", "model", "--object", "model")
        said = exported("--name", "baselin", expect=2)
        assert "did you mean baseline?" in said and "Nor is it an object" in said


def test_a_named_folder_refuses_other_arguments_unless_told_to_continue(tmp_path):
    with Lab(tmp_path) as lab:
        lab.tenure("start", JOB, "--steps", 2, "--", "rate=0.1")
        for options in ((), ("--inline",)):
            (line,) = lab.tenure(
                "start", JOB, *options, "--", "rate=0.2", expect=2
            ).stdout.splitlines()
            assert "`rate=0.1` there and `rate=0.2` here" in line and "--continue" in line
        lab.tenure("start", JOB, "--steps", 3, "--continue", "--", "rate=0.2")
        said = lab.tenure("start", JOB, "--steps", 4, "--inline", "--", "rate=0.1").stdout
        assert "going on with the arguments `rate=0.2`" in said
        lab.tenure("start", JOB, "--steps", 5, "--continue", "--", "rate=0.1")
        assert [row["rate"] for row in lab.metrics()] == [0.1, 0.1, 0.2, 0.2, 0.1]


@pytest.mark.slow
def test_the_first_command_goes_on_with_what_was_replaced_until_a_new_value_is_named(tmp_path):
    def start(*options):
        lab.start("job.py", "--steps", 10**6, "--policy", "retries=1", *options, "--", "pace=0.02")
        return advance(lab)

    def stop():
        lab.tenure("stop")
        return lab.finish()

    with Lab(tmp_path) as lab:
        lab.write(JOB.read_text())
        newer = lab.write(JOB.read_text(), "next/newer.py")
        start()
        changes = "--job", newer, "--microbatch", 4, "--policy", "retries=2"
        lab.tenure("replace", *changes, "--", "pace=0.02", "rate=0.002")
        stop()
        status = start()
        assert (status["job"], status["microbatch"], next_row(lab)["rate"]) == (
            str(newer),
            4,
            0.002,
        )
        said = stop()
        assert "microbatch=4, retries=2" in said and "; exact)" in said
        newer.write_text(newer.read_text().replace("workers=1", "workers=1, microbatch=2"))
        assert start()["microbatch"] == 2
        assert "retries=2" in stop()
        start("--policy", "retries=5")
        assert "retries=2" not in stop()
