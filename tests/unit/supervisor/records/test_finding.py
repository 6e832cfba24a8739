"""A name finds its run, and no command that changes a run comes to another project's by a guess."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

import tenure
from tenure.supervisor.records.finding import find_named, find_run, folder_named, words_for
from tenure.supervisor.records.folder import RunFolder


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Makes a run's folder. With `started_in`, the run is live, and a process there signs it."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def make(path, started_in=None):
        folder = RunFolder(Path(path))
        folder.path.mkdir(parents=True)
        folder.status.write_text("{}")
        (folder.path / "lock").touch()
        if started_in:
            process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=started_in)
            (folder.path / "lock").write_text(f"{stack.enter_context(process).pid}\n")
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            with folder.socket_address() as address:
                listener.bind(address)
            listener.listen(128)
            stack.enter_context(folder.registered())
        return folder.path

    with contextlib.ExitStack() as stack:
        yield make


@pytest.mark.parametrize("name", ["", " ", "a/b", "..", ".x", "-x", "node-1", "a\x1b", "x" * 256])
def test_an_unfit_name_is_refused(name):
    with pytest.raises(tenure.JobError):
        folder_named(name)


def test_a_name_finds_the_run_here_before_a_live_one_elsewhere(make):
    theirs = make("../other/runs/baseline", started_in="..")
    assert find_named("baseline").path == theirs
    ours = make("runs/baseline")
    assert tenure.connect("baseline").dir == find_named("runs/baseline").path == ours
    assert words_for(RunFolder(ours)) == "baseline"
    assert words_for(RunFolder(theirs)) == f"--run-dir {theirs}"
    with pytest.raises(tenure.JobError, match="did you mean baseline"):
        find_named("basline")


def test_a_folder_and_a_name_that_are_two_runs_are_told_apart(make):
    make("runs/a")
    beside = make("a")
    assert tenure.connect("a").dir == find_named("./a").path == beside
    with pytest.raises(tenure.JobError, match="two runs are named a"):
        find_named("a")


def test_another_projects_live_run_is_the_last_guess_and_only_to_look_at(make):
    theirs = make("nested/runs/theirs", started_in="..")
    assert find_run(None).path == theirs
    with pytest.raises(tenure.JobError, match=r"(?s)no run was started from this.*theirs"):
        find_run(None, only_ours=True)
    os.utime(make("runs/older") / "status.json", (0, 0))
    latest = make("runs/latest")
    assert find_run(None).path == find_run(None, only_ours=True).path == latest


def test_a_live_run_that_was_started_here_is_ours_wherever_its_folder_is(make):
    make("runs/ended")
    ours = make("../scratch/first", started_in=".")
    assert find_run(None, only_ours=True).path == ours
    make("runs/second", started_in="..")
    with pytest.raises(tenure.JobError, match=r"(?s)several runs are live.*second .*first "):
        find_run(None)


def test_a_hosts_folder_has_its_runs_name(make):
    follower = make("runs/big/node-1", started_in="..")
    assert RunFolder(follower).name == "big"
    assert find_named("big").path == find_run(None, only_ours=True).path == follower
