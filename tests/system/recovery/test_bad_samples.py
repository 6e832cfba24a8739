"""A sample that will not load is retried, and then named or substituted."""

import pytest

from harness import JOBS, Lab, wait_for

JOB = JOBS / "spoilt_samples.py"
LASTING = {100: "raise", 109: "segfault", 118: "gil", 127: "unpicklable", 139: "kill"}
PASSING = {105: "raise", 122: "segfault", 131: "hang"}


def words(lab, name):
    return (lab.path / name).read_text().split()


def seen(lab):
    return [int(word) for word in words(lab, "seen")]


@pytest.fixture(scope="module")
def substituted(tmp_path_factory):
    planted = [f"{index}:{kind}" for index, kind in LASTING.items()]
    planted += [f"{index}:{kind}:once" for index, kind in PASSING.items()]
    with Lab(tmp_path_factory.mktemp("substituted")) as lab:
        lab.start(JOB, "--", "--substitute", *planted)
        lab.finish()
        yield lab


def test_a_passing_fault_is_retried_and_changes_nothing(substituted):
    for index in PASSING:
        assert (substituted.path / f"fired-{index}").exists()
        assert seen(substituted)[index - 100] == index


def test_a_lasting_fault_is_substituted_and_recorded(substituted):
    events = {event["index"]: event for event in substituted.events("substituted")}
    assert events.keys() == LASTING.keys()
    wanted = [events[n]["substitute"] if n in events else n for n in range(100, 140)]
    assert seen(substituted) == wanted
    assert not LASTING.keys() & set(wanted)
    assert all(event["id"] == index - 100 for index, event in events.items())
    assert events[118]["cause"] == "hung for more than 1 s"
    assert all("in __getitem__" in events[index]["detail"] for index in (100, 109, 118))
    assert not substituted.events("failure")


def test_a_substitute_depends_only_on_the_seed_and_the_id(substituted, tmp_path):
    with Lab(tmp_path) as lab:
        lab.tenure("start", JOB, "--inline", "--", "--substitute", *(f"{n}:raise" for n in LASTING))
        assert seen(lab) == seen(substituted)
        assert words(lab, "noise") == words(substituted, "noise")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("raise", "RuntimeError: planted fault"), ("segfault", "SIGSEGV"), ("hang", "hung for more")],
)
def test_by_default_the_run_fails_at_the_sample_and_names_it(tmp_path, kind, cause):
    with Lab(tmp_path) as lab:
        output = lab.tenure("start", JOB, "--", f"113:{kind}", expect=1).stdout
        [line] = [line for line in output.splitlines() if "failed 2 times" in line]
        assert "sample 13 (dataset index 113)" in line
        assert cause in line
        assert output.count("in __getitem__") == 1
        assert len(words(lab, "attempts")) >= 2
        assert seen(lab) == [*range(100, 112)]
        assert "failed at step 3; saved" in output
        wait_for(lambda: not lab.processes(), 5)


def test_a_sampler_that_fails_in_a_later_epoch_is_named(tmp_path):
    with Lab(tmp_path) as lab:
        output = lab.tenure("start", JOB, "--steps", 20, expect=1).stdout
        assert "41 indices for epoch 1, but 40" in output
        assert [event["kind"] for event in lab.events("failure")] == ["data"]
