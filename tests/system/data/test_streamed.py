"""Streams through the real commands: the same items and bits, whatever happens."""

import pytest
from any_data_runs import EVERY, JOB, arguments, epochs, finished, fired, start, steps, warnings
from cluster import Hosts
from jobs.library_data import write_shards

from harness import Lab, read_lines, same_bits

TWICE = {"epochs": 2, "drop_last": False, "dropout": 0.2}


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path / "lab") as lab:
        yield lab


def state(lab):
    return lab.checkpoint()["state"]


@pytest.mark.parametrize(
    "kind",
    [
        "split",
        pytest.param("packed", marks=pytest.mark.slow),
        pytest.param("hugging_face", marks=pytest.mark.slow),
        pytest.param("web_dataset", marks=pytest.mark.slow),
    ],
)
def test_kills_and_two_stops_change_no_item_and_no_bit(kind, lab, tmp_path):
    write_shards(tmp_path / "shards")
    calm = finished(tmp_path / "calm", kind, workers=1, **TWICE)
    fault = "step:kill:2:1,step:ledger:4:1,step:stop:6:1,sample:kill:40:1,step:stop:14:1"
    for workers in (3, 2, 4):
        output = start(lab, kind, workers=workers, fault=fault, slots=12, pace_s=0.02, **TWICE)
    assert "completed" in output and len(lab.events("stopped")) == 2
    assert fired(lab) == dict.fromkeys(["step-2", "step-4", "step-6", "sample-40", "step-14"], 1)
    assert steps(lab) == steps(calm) and same_bits(state(lab), state(calm))
    assert not warnings(lab)
    first, second = epochs(steps(calm))
    if kind != "packed":
        assert sorted(first) == sorted(second) == EVERY and first != second


def test_other_ranks_and_microbatches_get_the_same_items_and_the_same_gradient(tmp_path):
    options = {"epochs": 2, "drop_last": False, "weighted": True, "evaluate": "split"}
    one = finished(tmp_path / "one", "split", **options)
    three = finished(tmp_path / "three", "split", ranks=3, microbatch=1, **options)
    assert steps(one) == steps(three) and len(steps(one)[-1].numbers) == 1
    for name, value in state(one)["model"].items():
        assert value.allclose(state(three)["model"][name], atol=1e-6), name
    evaluations = read_lines(one.path / "evaluations")
    assert evaluations == read_lines(three.path / "evaluations")
    for step, (after, size_before, size, groups) in zip((11, 22), evaluations, strict=True):
        assert (after, size_before, size) == (step, None, 61)
        assert sorted(number for group in groups for number in group) == EVERY
    assert read_lines(one.path / "totals") == [[None, None]]


def test_a_killed_consumer_has_nothing_read_twice_and_the_rest_is_counted(lab):
    options = {"batch_size": 7, "drop_last": True}
    start(lab, "split", epochs=1, fault="step:kill:3:1,step:kill:8:1", **options)
    assert fired(lab) == {"step-3": 1, "step-8": 1}
    measured, *read = read_lines(lab.path / "read")  # That was before the set-up gave its seed.
    assert sorted(read) == EVERY and measured == steps(lab)[0].numbers[0]
    assert [len(step.numbers) for step in steps(lab)] == [7] * 8
    assert [(event["count"], event["exact"]) for event in lab.events("left_out")] == [(5, True)]
    lanes = lab.client.status()["lanes"]
    assert [lane["position"] for lane in lanes] == [23, 7, 0, 26]
    assert "lanes at 23" in lab.tenure("status").stdout
    assert "3:26" in lab.tenure("top", "--once").stdout
    assert "already completed" in start(lab, "split", epochs=1, **options)
    start(lab, "split", epochs=2, **options)
    assert list(map(len, epochs(steps(lab)))) == [56, 56]


def test_a_killed_evaluation_counts_each_item_once(lab):
    start(lab, "indexed", steps=2, ranks=2, evaluate="packed", fault="group:kill:109:1")
    assert fired(lab) == {"group-109": 1}
    ((_, _, size, groups),) = read_lines(lab.path / "evaluations")
    numbers = [number for group in groups for number in group]
    assert size == len(numbers) == len(set(numbers)) == 59


@pytest.mark.slow
def test_exact_state_spares_the_replay_and_an_incomplete_one_is_found_out(tmp_path):
    for kind, is_replayed in (("counting", False), ("forgetful", True)):
        options = {"batch_size": 60, "slots": 120}
        calm = finished(tmp_path / f"calm-{kind}", kind, "--inline", steps=8, **options)
        lab = finished(tmp_path / kind, kind, steps=6, **options)
        (lab.path / "read").unlink()
        start(lab, kind, steps=8, **options)
        assert steps(lab) == steps(calm) and same_bits(state(lab), state(calm))
        assert (100 in read_lines(lab.path / "read")) == is_replayed
        reasons = [event["message"] for event in lab.events("replaying")]
        assert len(reasons) == 2 * is_replayed and all("leaves something" in r for r in reasons)
        assert not warnings(lab)


@pytest.mark.parametrize("how", ["raise", "kill", pytest.param("hang", marks=pytest.mark.slow)])
def test_a_failing_lane_is_restarted_and_then_named(how, lab):
    options = {"steps": 9, "retries": 1, "sample_timeout": 0.5, "on_bad_sample": "substitute"}
    options["drop_last"] = True
    fault = f"sample:{how}:12:1,sample:{how}:41:2"
    output = start(lab, "counting", fault=fault, expect=1, **options)
    assert "the item at position 20 of lane 1 failed 2 times" in output
    assert "does nothing for a stream" in output
    assert fired(lab) == {"sample-12": 1, "sample-41": 2}
    assert lab.checkpoint()["tenure"]["step"] == 5  # Whether step 6 ends the epoch is unknown.
    start(lab, "counting", fault=fault, **options)
    assert [number for step in steps(lab) for number in step.numbers] == list(range(54))


@pytest.mark.slow
def test_a_stream_that_changes_is_said_to_be_no_longer_exact(lab):
    start(lab, "drifting", steps=2)
    assert not warnings(lab)
    assert "no longer exact: when lane 0" in start(lab, "drifting", steps=4)
    checked = lab.tenure("check", JOB, *arguments("drifting", epochs=1), expect=1)
    assert "no longer exact" in checked.stdout
    assert "ok:" in lab.tenure("check", JOB, *arguments("packed", epochs=1)).stdout


@pytest.mark.parametrize(("kind", "status"), [("unsplit", 2), ("reshuffled", 2), ("asking", 1)])
def test_lanes_that_duplicate_each_other_are_refused(kind, status, lab):
    output = lab.tenure("check", JOB, *arguments(kind, epochs=1), expect=status).stdout
    assert "lanes 0 and 1 of the stream give the same items" in output


@pytest.mark.slow
def test_the_lanes_are_part_of_the_run_and_a_short_stream_is_named(lab):
    said = start(lab, "split", steps=1, batch_size=62, drop_last=True, expect=1)
    assert "has 61 items for epoch 0" in said
    start(lab, "split", steps=1)
    output = start(lab, "split", steps=2, lanes=3, expect=2)
    assert "was a stream in 4 lanes and is now a stream in 3 lanes" in output


@pytest.mark.hosts
@pytest.mark.parametrize("drop_last", [False, True])
def test_hosts_read_only_their_own_lanes(drop_last, tmp_path):
    with Hosts(tmp_path, 2) as hosts:
        options = {"epochs": 2, "drop_last": drop_last, "fault": "step:kill:3:1"}
        hosts.start_all(*arguments("split", **options), job=JOB)
        hosts.finish()
    assert fired(hosts[1]) == {"step-3": 1}
    read = [set(read_lines(lab.path / "read")) for lab in hosts.labs]
    assert read == [set(range(23)), set(range(23, 61))]
    trained = steps(*hosts.labs)
    for numbers in epochs(trained):
        # With drop_last, host 0 borrows five shares of 3, which the job sees and do not count.
        assert (len(numbers), len(set(numbers))) == ((72, 57) if drop_last else (61, 61))
    left_out = [
        [e["count"] for e in lab.events("left_out") if not e["epoch"]] for lab in hosts.labs
    ]
    assert left_out == ([[2], [2]] if drop_last else [[], []])
