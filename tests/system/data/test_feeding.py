"""Lent batches, collators, threads and added workers, through the real commands."""

import pytest
from any_data_runs import arguments, fired, warnings

from harness import JOBS, Lab, read_lines

JOB = JOBS / "fed.py"
COLLATED = {"steps": 12, "microbatch": 3, "collate_in": "workers"}


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path / "lab") as lab:
        yield lab


def start(lab, kind, *flags, expect=0, **options):
    return lab.tenure("start", JOB, *flags, *arguments(kind, **options), expect=expect).stdout


def inline_metrics(tmp_path, kind, **options):
    with Lab(tmp_path / "inline") as lab:
        start(lab, kind, "--inline", **options)
        return lab.metrics()


@pytest.mark.parametrize("habit", ["torch", "numpy", "keep"])
def test_a_lent_batch_is_the_users_own_across_kills_and_many_turns_of_the_ring(lab, habit):
    fault = "step:kill:30:1,step:kill:71:1"
    start(lab, "large", steps=150, slots=80, snapshot_every=4, habit=habit, fault=fault)
    assert fired(lab) == {"step-30": 1, "step-71": 1}
    lent = [is_lent for _, is_lent in read_lines(lab.path / "lent")]
    assert sum(lent) > len(lent) / 2
    assert lab.checkpoint()["state"]["total"] == sum(range(150 * 8)) * 2**15
    assert bool(read_lines(lab.path / "kept")[0]) == (habit == "keep")


@pytest.mark.slow
def test_a_loop_that_keeps_thousands_of_batches_soon_gets_copies_and_none_changes(lab):
    start(lab, "large", steps=2050, slots=80, habit="hoard", fault="step:kill:20:1")
    assert fired(lab) == {"step-20": 1} and read_lines(lab.path / "kept")[0] >= 2000
    lent = [is_lent for _, is_lent in read_lines(lab.path / "lent")]
    assert any(lent[:30]) and not any(lent[-1000:])


def test_collators_give_the_consumers_bits_whatever_befalls_them(lab, tmp_path):
    fault = (
        "collate:kill:9:1,collate:raise:30:2,collate:hang:50:1,collate:kill:9005:1,step:kill:9:1"
    )
    start(lab, "texts", ranks=2, fault=fault, sample_timeout=1, **COLLATED)
    faults = {"collate-9": 1, "collate-30": 2, "collate-50": 1, "collate-9005": 1, "step-9": 1}
    assert fired(lab).keys() == faults.keys()
    assert all(is_elsewhere for *_, is_elsewhere in read_lines(lab.path / "collated"))
    restarts = [event["message"] for event in lab.events("worker_restarted")]
    assert len(restarts) == 3 and all(text.startswith("collator-") for text in restarts)
    assert len(lab.events("failure")) == 1
    with Lab(tmp_path / "consumer") as plain:
        start(plain, "texts", ranks=2, **COLLATED | {"collate_in": "consumer"})
    assert lab.metrics() == plain.metrics()


@pytest.mark.parametrize(("how", "cause"), [("raise", "planted at 20"), ("kill", "SIGKILL")])
def test_a_batch_that_cannot_be_collated_is_named_and_the_steps_before_it_are_saved(
    lab, how, cause
):
    output = start(
        lab,
        "texts",
        fault=f"collate:{how}:20:99",
        retries=1,
        snapshot_every=1,
        expect=1,
        **COLLATED,
    )
    assert "collating samples 19 to 21 failed 2 times" in output and cause in output
    assert lab.checkpoint()["tenure"]["step"] == 2


def test_collators_change_with_a_replacement_and_the_status_says_when_to_use_them(lab):
    options = {"steps": 10**6, "collate_s": 0.01, "step_s": 0.005}
    lab.start(JOB, *arguments("texts", collate_in="consumer", **options))
    lab.until(lambda status: 'collate_in="workers"' in status.get("bottleneck", ""))
    loaders = lab.pids("loader")
    for version in (1, 2):
        more = arguments("texts", version=version, collate_in="workers", **options)[1:]
        lab.client.replace(args=more).wait(90)
        step = lab.client.status()["step"]
        lab.until(lambda status, step=step: status["step"] > step + 2)
        assert read_lines(lab.path / "collated")[-1][1:] == [version, True]
    assert lab.pids("loader") == loaders and len(lab.pids("collator")) == 2


def test_workers_are_added_while_the_loop_waits_and_the_samples_stay_the_same(lab):
    lab.start(JOB, *arguments("remote", steps=10**6, workers=None))
    lab.until(lambda status: len(lab.pids("loader")) > 2)
    step = lab.client.status()["step"]
    lab.until(lambda status: status["step"] > step + 20)
    assert "the loop waited for data" in lab.events("workers")[0]["message"]
    lab.client.stop()
    lab.finish()
    numbers = [row["numbers"] for row in lab.metrics()]
    assert numbers == [sum(range(8 * n, 8 * n + 8)) for n in range(len(numbers))]


@pytest.mark.slow
def test_threads_give_the_same_samples_and_a_hang_among_them_is_named(lab, tmp_path):
    start(lab, "remote", steps=30, threads=16, fault="sample:hang:150:1", sample_timeout=2)
    assert any(name.startswith("load") for name in read_lines(lab.path / "threads"))
    (restart,) = lab.events("worker_restarted")
    assert "sample 150" in restart["message"] and not warnings(lab)
    assert lab.metrics() == inline_metrics(tmp_path, "remote", steps=30)


@pytest.mark.slow
def test_a_dataset_that_draws_is_loaded_one_by_one_with_a_notice(lab, tmp_path):
    start(lab, "remote", steps=12, threads=8, habit="draw")
    assert any("draws random numbers" in each["message"] for each in lab.events("notice"))
    assert lab.metrics() == inline_metrics(tmp_path, "remote", steps=12, habit="draw")


COSTLY = """
    import os, signal, sys, time
    from pathlib import Path
    import tenure

    class Slow:
        def state_dict(self):
            time.sleep(0.1)
            print("snapshot")
            return {}

        def load_state_dict(self, state):
            pass

    def train(run):
        run.keep(slow=Slow())
        seen, killed = [], Path(os.environ["LAB"], "killed")
        for step in run.steps():
            seen += [each for batch in step.microbatches() for each in batch.tolist()]
            if step.number == 70 and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        assert seen == list(range(200)), seen

    data = (lambda: iter(range(999))) if sys.argv[1] == "stream" else list(range(999))
    job = tenure.Job(train=train, data=data, batch_size=2, shuffle=False, steps=100, slots=12)
"""


@pytest.mark.parametrize("kind", ["indexed", pytest.param("stream", marks=pytest.mark.slow)])
def test_few_slots_force_no_costly_snapshots_and_a_restart_loads_the_samples_again(lab, kind):
    output = lab.tenure("start", lab.write(COSTLY), "--", kind).stdout
    assert len(lab.events("recovered")) == 1
    assert output.count("snapshot\n") < 20  # One for each full ring would make more than 30.
