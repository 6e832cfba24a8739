"""The four promises with one rank: runs full of faults, against one with none."""

import os
import signal
from collections import Counter

import pytest

from harness import JOBS, Lab, gone, same_bits, wait_for

JOB = JOBS / "ordeal.py"
SAMPLES = 8 * 40
CONSUMER_FAULTS = {
    "0:setup:kill": "killed by SIGKILL",
    "1:backward:raise": "RuntimeError: planted fault",
    "4:begin:kill": "killed by SIGKILL",
    "7:backward:segfault": "killed by SIGSEGV",
    "10:update:hang": "hung for more than 1.5 s",
    "13:backward:gil": "hung for more than 1.5 s",
    "16:update:stop": "stopped by a signal",
    "19:snapshot:raise": "RuntimeError: planted fault",
    "22:copy:kill": "killed by SIGKILL",
    "25:copy:stop": "stopped by a signal",
    "29:update:kill": "killed by SIGKILL",
    "28:restore:segfault": "killed by SIGSEGV",
    "34:snapshot:gil": "hung for more than 1.5 s",
    "40:update:kill": "killed by SIGKILL",
    "40:after:kill": "killed by SIGKILL",
}


def noted(lab, name):
    return [tuple(line.split()) for line in (lab.path / name).read_text().splitlines()]


def loads(lab):
    """How often each sample was loaded. Its index and its noise tell it from all others."""
    return Counter(load[:2] for load in noted(lab, "loads"))


def weights(lab):
    return lab.checkpoint()["state"]


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("calm")) as lab:
        lab.start(JOB, "--workers", 1)
        lab.finish()
        assert not lab.events("failure")
        yield lab


@pytest.fixture(scope="module")
def consumer_faults(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("consumer")) as lab:
        lab.start(JOB, "--", "--impatient", *CONSUMER_FAULTS)
        lab.finish()
        yield lab


def strike(lab, step, role, number):
    """Signals every process in a role while the consumer is in a step, and sees them die."""
    wait_for(lambda: (lab.path / f"at-{step}").exists() or lab.process.poll() is not None)

    def of_role(status):
        return [a["pid"] for a in status["actors"] + status["helpers"] if a["role"] in role.split()]

    def are_up(status):
        roles = {each["role"] for each in status["actors"] + status["helpers"]}
        return roles >= set(role.split()) and all(pid and not gone(pid) for pid in of_role(status))

    pids = of_role(lab.until(are_up))
    for pid in pids:
        os.kill(pid, number)
    (lab.path / f"open-{step}").touch()
    wait_for(lambda: all(map(gone, pids)))


def run_with_strikes(lab, strikes, *planted):
    """The last step waits, so that the run cannot end before a fault has been noticed."""
    lab.start(JOB, "--", *(f"{step}:backward:gate" for step in (*strikes, 40)), *planted)
    for step, (role, number) in strikes.items():
        strike(lab, step, role, number)
    (lab.path / "open-40").touch()
    lab.finish()


@pytest.fixture(scope="module")
def helper_faults(tmp_path_factory):
    strikes = {
        3: ("standby", signal.SIGKILL),
        8: ("template standby", signal.SIGKILL),
        13: ("consumer", signal.SIGKILL),
        18: ("coordinator", signal.SIGKILL),
        23: ("coordinator", signal.SIGSTOP),
    }
    with Lab(tmp_path_factory.mktemp("helpers")) as lab:
        run_with_strikes(lab, strikes, "5:update:kill", "9:update:kill")
        yield lab


@pytest.fixture(scope="module")
def pipeline_faults(tmp_path_factory):
    strikes = {
        3: ("loader", signal.SIGKILL),
        9: ("template standby loader", signal.SIGSTOP),
        16: ("ledger", signal.SIGKILL),
        23: ("ledger", signal.SIGSTOP),
    }
    with Lab(tmp_path_factory.mktemp("pipeline")) as lab:
        run_with_strikes(lab, strikes)
        yield lab


@pytest.fixture(scope="module")
def inline(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("inline")) as lab:
        lab.start(JOB, "--inline")
        lab.finish()
        yield lab


@pytest.fixture(params=["consumer_faults", "helper_faults", "pipeline_faults", "inline"])
def other(request):
    return request.getfixturevalue(request.param)


def test_same_samples(calm, other):
    assert loads(other).keys() == loads(calm).keys()
    assert set(noted(other, "batches")) == set(noted(calm, "batches"))


def test_same_weights(calm, other):
    assert same_bits(weights(other), weights(calm))


def test_each_step_is_logged_once(calm, other):
    def losses(lab):
        return [(line["step"], line["loss"]) for line in lab.metrics()]

    assert losses(other) == losses(calm)
    assert [step for step, _ in losses(calm)] == list(range(1, 41))


def test_nothing_is_left_behind(other):
    wait_for(lambda: not other.processes(), 5)


@pytest.mark.parametrize("name", ["calm", "consumer_faults", "helper_faults"])
def test_nothing_is_loaded_twice_and_no_worker_restarts(name, request):
    lab = request.getfixturevalue(name)
    assert list(loads(lab).values()) == [1] * SAMPLES
    assert len({pid for *_, pid in noted(lab, "loads")}) <= 2
    assert not lab.events("worker_restarted")


def test_every_consumer_fault_fired_and_was_named(consumer_faults):
    fired = {path.name.removeprefix("fired-") for path in consumer_faults.path.glob("fired-*")}
    assert fired == CONSUMER_FAULTS.keys()
    causes = Counter(event["cause"] for event in consumer_faults.events("failure"))
    assert causes >= Counter(CONSUMER_FAULTS.values())


def test_a_crash_or_a_hang_records_the_users_stack(consumer_faults):
    for event in consumer_faults.events("failure"):
        if event["cause"] != "killed by SIGKILL":
            assert "ordeal.py" in event["detail"], event


def test_a_recovery_is_one_line_with_cause_step_seconds_and_samples(consumer_faults):
    lines = consumer_faults.output.splitlines()
    for event in consumer_faults.events("recovered"):
        assert f"tenure: {event['message']}" in lines
    [line] = [line for line in lines if "failed in step 7 " in line]
    assert "killed by SIGSEGV; continued from step 6 in " in line
    assert line.endswith(" samples reused")
    assert "Traceback" not in consumer_faults.output


def test_the_other_actors_deaths_were_noticed(helper_faults, pipeline_faults):
    actors = Counter(event["actor"] for event in helper_faults.events("failure"))
    assert actors == {"coordinator": 2, "consumer-0": 3}
    assert [event["actor"] for event in pipeline_faults.events("failure")] == ["ledger"] * 2
    causes = Counter(event["cause"] for event in pipeline_faults.events("worker_restarted"))
    assert causes >= Counter({"killed by SIGKILL": 2, "stopped by a signal": 2})


def test_a_standby_or_a_template_that_dies_with_the_consumer_costs_no_retry(tmp_path):
    with Lab(tmp_path) as lab:
        run_with_strikes(lab, {3: ("consumer standby template", signal.SIGKILL)})
        assert [event["cause"] for event in lab.events("failure")] == ["killed by SIGKILL"]
