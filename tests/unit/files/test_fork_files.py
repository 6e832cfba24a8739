"""A fork begins with the first run's files as they were at its step, and never changes those."""

import os
from pathlib import Path

import attrs
from file_runs import FileRun

from tenure.files.disk import Disk
from tenure.files.inheriting import ReplayedFiles, inherit_files, named_paths
from tenure.files.replaying import hide_later_files
from tenure.files.rules import FileRules
from tenure.files.scratch import Scratch


def job(first=0, last=4, out="out", mark="first"):
    def steps():
        os.makedirs(out, exist_ok=True)
        log = open(f"{out}/log", "w")  # noqa: SIM115
        yield
        for step in range(first + 1, last + 1):
            print(step, mark, file=log)
            Path(f"{out}/best.pt").write_text(f"{step} {mark}")
            Path(f"{out}/seen.json").write_text(" ".join(sorted(os.listdir(out))))
            Path(f"{out}/{step}.part").write_text(mark)
            os.rename(f"{out}/{step}.part", f"{out}/{step}.ckpt")
            if step > 1 and out == "out":
                os.remove(f"out/{step - 1}.ckpt")
            with open("shared.csv", "a") as file:
                print(step, mark, file=file)
            yield

    return steps


def forked(first, step, values=(), replayed=None):
    fork = FileRun.__new__(FileRun)
    fork.folder, fork.dir = first.folder, first.folder.parent / "fork"
    fork.dir.mkdir()
    fork.records = first.records.copy_answers_to(fork.dir, "fork")
    rules = named_paths(str(first.folder), values, ["out"])
    files = inherit_files(first.records, None, fork.records, rules, step, replayed)
    rules = FileRules(directory=str(fork.dir), run_key=first.rules.run_key, is_continued=True)
    fork.rules = attrs.evolve(rules, fork=files.rules)
    return fork, files


def first_run(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "shared.csv").write_text("earlier\n")
    first = FileRun(home)
    first.start(job(), closes=True)
    return first


def test_it_has_the_files_of_its_step_and_sees_none_of_the_later_ones(tmp_path):
    first = first_run(tmp_path)
    before = first.texts(first.folder)
    fork, files = forked(first, 2, ["./out", "0.1"])
    assert [os.path.basename(path) for path in files.emptied] == ["2.ckpt", "best.pt"]
    assert [os.path.basename(path) for path in files.later] == ["seen.json"]
    assert (fork.dir / "fork-files/out/best.pt").read_text() == ""
    fork.start(job(2, 3, mark="fork"), 2)
    assert fork.texts(fork.dir / "fork-files") == {
        "out/log": "1 first\n2 first\n3 fork\n",
        "out/best.pt": "3 fork",
        "out/seen.json": "2.ckpt best.pt log seen.json",
        "out/3.ckpt": "fork",
        "shared.csv": "earlier\n1 first\n2 first\n3 fork\n",
    }
    fork.rewind(1)
    assert (fork.dir / "fork-files/out/log").read_text() == "1 first\n"
    assert first.texts(first.folder) == before


def test_weights_that_were_overwritten_come_from_the_replay(tmp_path):
    first, replayed = first_run(tmp_path), ReplayedFiles(tmp_path / "replay", after_step=1)
    scratch = Scratch(Disk(), FileRules().writing_in(replayed.folder).scratch)
    hide_later_files(first.records, None, (1, True), scratch.folder)
    assert sorted(scratch.names(str(first.folder / "out"))) == ["best.pt", "log", "seen.json"]
    again = Path(replayed.place_of(str(first.folder / "out/best.pt"), str(first.dir)))
    again.parent.mkdir(parents=True)
    again.write_text("2 again")
    fork, files = forked(first, 2, replayed=replayed)
    assert (fork.dir / "fork-files/out/best.pt").read_text() == "2 again"
    assert [os.path.basename(path) for path in files.emptied] == ["2.ckpt"]


def test_a_new_path_that_its_arguments_name_is_written_where_they_say(tmp_path):
    first = first_run(tmp_path)
    before = first.texts()
    fork, _ = forked(first, 2, ["new/out", "."])
    fork.start(job(2, 3, "new/out", "fork"), 2)
    now = first.texts()
    assert now["new/out/log"] == "3 fork\n" and now["new/out/3.ckpt"] == "fork"
    assert {name: text for name, text in now.items() if not name.startswith("new/")} == before
