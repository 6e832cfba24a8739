"""`tenure run` takes a script with its own loop from its first line to its last."""

import json
import re

from script_runs import (
    WITH_ENGINE,
    assert_recovered,
    assert_same,
    outcome,
    plain_outcome,
    supervise,
)

from harness import JOBS, Lab

pytestmark = WITH_ENGINE
SCRIPT = JOBS / "own_loop.py"
PACKAGE_MAIN = """
    import os

    os.environ["READ_AT_IMPORT"] = "first"
    import json, multiprocessing, sys

    import torch

    from .settings import RATE

    multiprocessing.set_start_method("spawn")
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=RATE)
    for step in range(2):
        weight.sum().backward()
        optimizer.step()
    is_main = sys.modules["__main__"].__dict__ is globals() and not multiprocessing.parent_process()
    print("RESULT", json.dumps([__name__, __spec__.name, sys.argv, sys.path[0], is_main]))
    sys.exit(int(sys.argv[1]))
"""


# These belong to job files or to Tenure's insides, so a script's user is never told of them.
FOREIGN_WORDS = re.compile(
    r"\b(job|tenure start|Policy|run\.(keep|state|parallel)|microbatch|ledger|consumer|incarnation"
    r"|attempt|generation|commit(ted)?|boundary|template|frontier|forking|forward)\b"
)


def assert_in_a_scripts_words(output):
    ours = [line for line in output.splitlines() if line.startswith("tenure: ")]
    assert ours and [line for line in ours if FOREIGN_WORDS.search(line)] == []


def lines_of(lab, name):
    return (lab.path / name).read_text().split()


def test_it_has_the_plain_bits_through_kills_and_tells_a_hang_from_an_evaluation(tmp_path):
    plain = plain_outcome(tmp_path, SCRIPT)
    faults = "step-1", "step-6:hang", "step-10:raise", "evaluation", "end"
    arguments = "--evaluation-s", 3, "--faults", *faults
    policy = "--policy", "step_timeout=2", "--policy", "snapshot_every=1"
    with Lab(tmp_path / "killed") as lab:
        said = supervise(lab, SCRIPT, *arguments, options=policy)
        assert_in_a_scripts_words(said)
        assert said.count("; restarting the script") == len(faults)
        assert said.count("Traceback") == 1 and not lab.events("warning")
        assert_recovered(lab, "step-1", "step-6", "step-10", "evaluation", "end")
        traceback = lab.events("failure")[-2]["detail"]
        assert re.findall(r", in (\S+)", traceback)[:3] == ["<module>", "main", "reach"]
        (hang,) = [each for each in lab.events("failure") if "hung" in each["cause"]]
        assert hang["step"] == 6 and " in reach" in hang["detail"]
        assert_same(outcome(lab), plain)
        assert [row["step"] for row in lab.metrics()] == list(range(1, 13))
        assert lab.events("completed")[0]["step"] == 12
        said = lab.tenure("report").stdout
        assert "(1 evaluation)" in said and "samples" not in said


def test_a_complete_run_is_left_alone_until_it_is_given_more_epochs(tmp_path):
    plain = plain_outcome(tmp_path, SCRIPT)
    with Lab(tmp_path / "extended") as lab:
        assert "stopped at step 3" in supervise(lab, SCRIPT, "--epochs", 2, options=("--steps", 3))
        assert not (lab.path / "handlers").exists()
        said = supervise(lab, SCRIPT, "--epochs", 2)
        assert "completed at step 8" in said
        assert_in_a_scripts_words(said)
        assert lines_of(lab, "handlers") == ["finally", "atexit"]
        said = supervise(lab, SCRIPT, "--epochs", 2)
        assert "already completed" in said
        assert_in_a_scripts_words(said)
        assert len(lines_of(lab, "set-ups")) == 2
        assert "completed at step 12" in supervise(lab, SCRIPT, options=["--continue"])
        assert_same(outcome(lab), plain)


def test_a_module_is_run_as_python_runs_it_and_its_exit_status_fails_the_run(tmp_path):
    with Lab(tmp_path) as lab:
        lab.write("RATE = 0.1", "package/settings.py")
        lab.write("", "package/__init__.py")
        main = lab.write(PACKAGE_MAIN, "package/__main__.py")
        output = lab.tenure("run", "-m", "package", "--", 3, expect=3).stdout
        told = json.loads(output.partition("RESULT")[2].splitlines()[0])
        assert told == ["__main__", "package.__main__", [str(main), "3"], str(lab.path), True]
        assert "sys.exit(3)" in output
        assert len(lab.events("failure")) == 1
        assert "no module package.gone" in lab.tenure("run", "-m", "package.gone", expect=2).stdout
