"""A fork goes on from any step of another run, and leaves that run and its files as they are."""

import json
import shlex
import shutil

import pytest
from script_runs import assert_same, edit, outcome, supervise
from spiky_runs import SPIKY, contents, open_gate, reach_gate, state

from harness import JOBS, Lab, same_bits

pytestmark = pytest.mark.preloaded


def fork_of(lab, name):
    """Returns a lab for the run `runs/NAME`, whose processes the given lab ends."""
    fork = Lab(lab.path, f"runs/{name}")
    fork.env = lab.env
    return fork


def texts(folder):
    """The files in the only output folder of `jobs/writing.py`, with the texts among them."""
    (out,) = (folder / "out").iterdir()
    is_text = (".csv", ".log", ".txt").__contains__
    return {path.name: is_text(path.suffix) and path.read_text() for path in out.iterdir()}


def test_a_fork_has_files_of_its_own_and_outlives_the_first_run(tmp_path):
    with Lab(tmp_path) as first:
        first.write("1", "rate.txt")
        first.tenure("start", JOBS / "writing.py", "--steps", 10)
        before, written = (contents(first.dir), contents(tmp_path / "out")), texts(tmp_path)

        fork = fork_of(first, "same")
        said = first.tenure("fork", 5, "same").stdout
        assert "runs/same/fork-files/" in said and "completed at step 10" in said
        assert "warning" not in said
        assert (contents(first.dir), contents(tmp_path / "out")) == before
        assert texts(fork.dir / "fork-files") == written
        assert sorted(path.name for path in fork.dir.glob("*.pt")) == ["at-4.pt", "at-8.pt"]
        records = [json.loads((lab.dir / "run.json").read_text()) for lab in (first, fork)]
        assert records[1]["id"] != records[0]["id"] == records[1]["fork"]["id"]

        shutil.rmtree(first.dir)
        first.write("2", "rate.txt")
        second = fork_of(first, "second")
        fork.tenure("fork", 3, "second", "--steps", 4)
        own = texts(second.dir / "fork-files")
        assert own["table-0.csv"].split() == ["step,rate", "1,1.0", "2,1.0", "3,1.0", "4,2.0"]
        assert "step-5.pt" not in own and texts(fork.dir / "fork-files") == written

        fork.tenure("rewind", 2)
        assert texts(fork.dir / "fork-files")["steps.txt"].split() == ["1", "2"]
        assert contents(tmp_path / "out") == before[1]


def test_a_script_is_forked_with_its_bits_or_with_another_rate_and_then_compared(tmp_path):
    with Lab(tmp_path) as first:
        script = tmp_path / "train.py"
        shutil.copy(JOBS / "own_loop.py", script)
        supervise(first, "train.py", options=("--policy", "checkpoint_every=4"))
        before = contents(first.dir), contents(tmp_path / "out")

        first.tenure("fork", 6, "same")
        same = fork_of(first, "same")
        assert_same(outcome(same, "runs/same/fork-files/out"), outcome(first))
        assert same.metrics() == first.metrics()

        assert "exists already" in first.tenure("fork", 4, "same", expect=2).stdout
        assert "only reached step 12" in first.tenure("fork", 13, "late", expect=1).stdout
        assert "--wrong" in first.tenure("fork", 4, "bad", "--", "--wrong", expect=2).stdout
        assert [path.name for path in (tmp_path / "runs").iterdir()] == ["same"]

        edit(script, "step, scores = 0, []", "step, scores = 0, []  # Edited.")
        said = first.tenure("fork", 4, "slow", "--set", "rate=0.001", "--steps", 6).stdout
        assert "stopped at step 6" in said
        command = shlex.split(said.partition("continue it with: ")[2].splitlines()[0])
        assert command == shlex.split("tenure run train.py --name slow --steps 6 -- --rate 0.001")
        slow = fork_of(first, "slow")
        assert "completed at step 12" in supervise(slow, "train.py", "--rate", 0.001)
        assert (contents(first.dir), contents(tmp_path / "out")) == before

        first.argv = lambda *words: [*slow.argv("")[:3], *words]
        found = json.loads(first.tenure("compare", "run", "same", "slow", "--json").stdout)
        # The loss of step 5 comes before the first update at the new rate.
        assert [each["step"] for each in found["metrics"]["loss"]["partings"]] == [None, 6]
        assert found["arguments"] == {"rate": [None, None, "0.001"]}
        assert [(each["file"], each["run"]) for each in found["files"]] == [("train.py", "slow")]


@pytest.mark.slow
def test_a_live_sharded_run_is_forked_and_both_end_with_the_same_bits(tmp_path):
    with Lab(tmp_path) as first:
        arguments = "--kind", "sharded", "--steps", 9
        first.start(SPIKY, "--ranks", 2, "--", *arguments, "--gates", 8)
        reach_gate(first, 8)
        first.until(lambda status: status["step"] == 7 and status["checkpoint"])
        first.tenure("fork", 6, "same", "--", *arguments)
        open_gate(first, 8)
        first.finish()
        same = fork_of(first, "same")
        assert same.metrics() == first.metrics() and same_bits(state(same), state(first))
