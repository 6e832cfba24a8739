"""`tenure replace` swaps code or rolls it back, and no request changes the arithmetic.

All tests share one live run, which is compared with an undisturbed one at the end.
"""

import asyncio
import os
import signal

import pytest
from operating import advance, edit, next_row, notes, row, same_state, undisturbed

import tenure
from harness import Lab, gone, wait_for

pytestmark = pytest.mark.preloaded


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("replacement")) as lab:
        lab.start(edit(lab), "--hold")
        yield lab
        assert_undisturbed(lab, tmp_path_factory.mktemp("undisturbed"))


def assert_undisturbed(lab, tmp_path):
    """Whichever tests have run, and in whichever order."""
    lab.tenure("stop")
    assert "stopped at step" in lab.finish()
    saved = lab.checkpoint()
    step = saved["tenure"]["step"]
    assert same_state(saved, undisturbed(tmp_path, step)[0])
    assert [r["step"] for r in lab.metrics() if r["phase"] == "train"] == [*range(1, step + 1)]
    evaluations = [r for r in lab.metrics() if r["phase"] == "evaluation"]
    assert saved["run_state"].get("evaluations", 0) == len(evaluations)


@pytest.fixture
def lab(live):
    advance(live)
    edit(live)
    live.client.replace().wait(60)
    return live


def test_new_code_goes_on_from_the_same_step_with_the_same_workers(lab):
    workers, before = lab.pids("loader"), len(notes(lab, "steps"))
    edit(lab, VERSION=2)
    said = lab.tenure("replace").stdout
    event = lab.events("replaced")[-1]
    assert "edited job.py" in said and "paused 0." in said
    assert f"{event['samples_reused']:,} samples reused" in event["message"]
    assert row(lab, event["step"])["version"] == 1
    first = row(lab, event["step"] + 1)
    assert (first["version"], first["loaded_by"], first["replayed"]) == (2, 1, 0)
    steps = notes(lab, "steps")[before:]
    assert len(set(steps)) == len(steps)
    assert lab.pids("loader") == workers


def test_a_syntax_error_does_not_interrupt_training(lab):
    consumers = lab.pids("consumer")
    lab.write("def train(:\n")
    assert "SyntaxError" in lab.tenure("replace", expect=1).stdout
    assert lab.pids("consumer") == consumers


@pytest.mark.parametrize("place", ["setup", "step"])
def test_code_that_fails_is_rolled_back_and_never_restarted(lab, place):
    generation = lab.client.status()["generation"]
    edit(lab, BROKEN=place, VERSION=3)
    said = lab.tenure("replace", expect=1).stdout
    assert "Traceback" in said and f"broken {place}" in said
    advance(lab)
    recoveries = len(lab.events("recovered"))
    os.kill(lab.pids("consumer")[0], signal.SIGKILL)
    wait_for(lambda: len(lab.events("recovered")) > recoveries)
    assert advance(lab)["generation"] == generation
    assert next_row(lab)["version"] == 1


@pytest.mark.parametrize(
    ("constants", "reason"),
    [
        ({"BATCH": 4}, "batch size was 8 and is now 4"),
        ({"SEED": 1}, "seed was 0 and is now 1"),
        ({"SHUFFLE": False}, "sample order"),
        ({"LENGTH": 48}, "dataset length"),
        ({"WIDTH": 9}, r"model.0.weight was \(8, 4\), and is now \(9, 4\)"),
        ({"STEPS": 1}, "the run is at"),
    ],
)
def test_what_would_change_the_samples_or_a_shape_is_refused(lab, constants, reason):
    edit(lab, **constants)
    with pytest.raises(tenure.RequestFailed, match=reason):
        lab.client.replace().wait(60)
    advance(lab)


def test_arguments_and_another_file_can_be_swapped_in(lab):
    other = edit(lab, "other.py", VERSION=4)
    said = lab.tenure("replace", "--job", other, "--", "--fast", "1").stdout
    assert "other.py" in said and "fast: default → 1" in said
    assert next_row(lab)["version"] == 4
    lab.client.replace(job=lab.path / "job.py").wait(60)
    assert next_row(lab)["arguments"] == 2
    lab.tenure("replace", "--")
    assert next_row(lab)["arguments"] == 0
    lab.tenure("replace", "--job", "missing.py", expect=2)


def test_a_module_imported_inside_train_belongs_to_its_generation(lab):
    lab.write("VALUE = 1\n", "helper.py")
    edit(lab, HELPER=True)
    lab.client.replace().wait(60)
    lab.write("VALUE = 2\n", "helper.py")
    lab.client.restart("consumer").wait(60)
    assert next_row(lab)["helper"] == 1
    assert lab.client.replace().wait(60)["changes"] == ["edited helper.py"]
    lab.write("VALUE = (\n", "helper.py")
    with pytest.raises(tenure.RequestFailed, match="SyntaxError"):
        lab.client.replace().wait(60)
    assert next_row(lab)["helper"] == 2


def test_data_swaps_the_workers_and_a_rollback_swaps_them_back(lab):
    workers = lab.pids("loader")
    edit(lab, VERSION=5)
    result = lab.client.replace(data=True).wait(60)
    assert result["samples_reused"] == 0 and all(map(gone, workers))
    assert row(lab, result["step"] + 1)["loaded_by"] == 5
    edit(lab, VERSION=6, BROKEN="step")
    lab.tenure("replace", "--data", expect=1)
    assert next_row(lab)["loaded_by"] == 5
    edit(lab)
    lab.tenure("replace", "--data")


def test_a_replacement_that_lacks_workers_can_be_given_some(lab):
    lab.tenure("workers", 0)
    request = lab.client.replace(data=True)
    lab.until(lambda _: request.poll() or "trying the new code" in request.progress)
    lab.client.workers(1).wait(60)
    assert "new workers" in request.wait(60)["changes"]


def replace_within_an_evaluation(lab, version, **constants):
    """Returns the request, and the step whose evaluation it interrupted in the second group."""
    edit(lab, VERSION=version, GATED_GROUP=1)
    # While paused it takes over without a step, which could lie beyond the gate.
    lab.client.pause().wait(60)
    lab.client.replace().wait(60)
    lab.client.resume().wait(60)
    wait_for((lab.path / f"at-group-{version}").exists)
    step = lab.until(lambda status: status["phase"] == "evaluation")["step"]
    if constants:
        edit(lab, **constants)
    request = lab.client.replace()
    lab.until(lambda _: request.poll() or "waiting for the present" in "".join(request.progress))
    (lab.path / f"open-group-{version}").touch()
    return request, step


def test_finished_groups_are_reused_when_the_code_is_the_same(lab):
    request, step = replace_within_an_evaluation(lab, 7)
    assert request.wait(60)["step"] == step
    assert [int(group) for at, group in notes(lab, "groups") if int(at) == step] == [*range(6)]


def test_new_code_evaluates_every_group_again(lab):
    request, step = replace_within_an_evaluation(lab, 8, VERSION=9)
    assert request.wait(60)["step"] == step
    assert row(lab, step, "evaluation")["scored_by"] == 9


def test_an_evaluation_by_code_that_is_rolled_back_leaves_no_trace(lab):
    request, step = replace_within_an_evaluation(lab, 10, VERSION=11, BROKEN="step")
    with pytest.raises(tenure.RequestFailed, match="broken step"):
        request.wait(60)
    assert row(lab, step, "evaluation")["scored_by"] == 10


def test_a_pause_ends_the_consumers_and_outlasts_a_replacement(lab):
    consumers, workers = lab.pids("consumer"), lab.pids("loader")
    lab.tenure("pause")
    step = lab.client.status()["step"]
    assert all(map(gone, consumers))
    edit(lab, WIDTH=9)
    with pytest.raises(tenure.RequestFailed, match="shape"):
        lab.client.replace().wait(60)
    edit(lab, VERSION=12)
    lab.client.replace().wait(60)
    assert f"step-{step:09d}.pt" in lab.tenure("checkpoint").stdout
    status = lab.client.status()
    assert (status["state"], status["step"], lab.pids("consumer")) == ("paused", step, [None])
    lab.tenure("resume")
    assert row(lab, step + 1)["version"] == 12 and lab.pids("loader") == workers


def test_a_held_run_waits_for_code_that_works(lab):
    workers, step = lab.pids("loader"), lab.client.pause().wait(60)["step"]
    edit(lab, BROKEN="step", BROKEN_FROM=step + 4)
    lab.client.replace().wait(60)
    lab.client.resume().wait(60)
    assert "broken step" in lab.until(lambda status: status["state"] == "held")["failure"]
    edit(lab, BROKEN="setup")
    lab.tenure("replace", expect=1)
    assert lab.client.status()["state"] == "held"
    edit(lab)
    lab.tenure("replace")
    assert advance(lab, 5)["failure"] is None and lab.pids("loader") == workers


def test_requests_at_once_take_turns(lab):
    generation, client = lab.client.status()["generation"], lab.client
    requests = [client.replace(), client.pause(), client.replace(), client.checkpoint()]
    requests += [client.resume(), client.replace()]
    results = [request.wait(60) for request in requests]
    generations = [result["generation"] for result in results if "generation" in result]
    assert generations == [generation + 1, generation + 2, generation + 3]
    assert "waiting for an earlier request" in requests[-1].progress


async def awaited(request):
    await request


async def streamed(request):
    async for _ in request:
        pass


WAYS = {
    "waited": lambda request: request.wait(60),
    "polled": lambda request: wait_for(request.poll),
    "iterated": list,
    "awaited": lambda request: asyncio.run(awaited(request)),
    "streamed": lambda request: asyncio.run(streamed(request)),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_following_a_request_yields_its_own_report(lab, way):
    client = lab.client
    WAYS[way](request := client.replace())
    assert [cost.outcome for cost in request.report.incarnations] == ["halted", "running"]
    assert client.last_report is request.report and request.progress
    edit(lab, BROKEN="step")
    failing = client.replace()
    assert client.last_report is not request.report
    with pytest.raises(tenure.RequestFailed) as raised:
        WAYS[way](failing)
    assert raised.value.report is failing.report is client.last_report
    outcomes = [cost.outcome for cost in failing.report.incarnations]
    assert outcomes == ["halted", "failed", "running"]
