"""A detached run's settings and split can be changed while it trains, and nothing leaks."""

import json
import os
import subprocess

import psutil
import pytest
import torch
from operating import advance, edit, next_row, row

import tenure
from harness import Lab, wait_for

pytestmark = pytest.mark.preloaded
REPLACEMENTS = int(os.environ.get("TENURE_TEST_REPLACEMENTS", 20))


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("operation")) as lab:
        assert "running in" in lab.tenure("start", edit(lab), "--detach", "--hold").stdout
        yield lab


@pytest.fixture
def lab(live):
    edit(live)
    live.client.replace(microbatch=4, ranks=1).wait(60)
    return live


def test_a_detached_run_is_listed(lab):
    (listed,) = json.loads(lab.tenure("list", "--json").stdout)
    assert (listed["state"], listed["dir"]) == ("running", str(lab.dir))


def test_edited_settings_take_effect_and_are_printed(lab):
    edit(lab, LR=0.1, GAMMA=0.98)
    said = lab.tenure("replace").stdout
    assert "optimizer lr: 0.01 → 0.1" in said and "by_step.gamma: 0.99 → 0.98" in said
    step = lab.events("replaced")[-1]["step"]
    assert row(lab, step + 1)["lr"] == pytest.approx(10 * row(lab, step)["lr"], rel=0.03)
    lab.client.restart("consumer").wait(60)
    advance(lab)
    state = torch.load(lab.client.checkpoint().wait(60)["path"], weights_only=True)["state"]
    assert state["by_step"]["gamma"] == 0.98
    assert state["optimizer"]["param_groups"][0]["initial_lr"] == 0.1


def test_the_split_can_change(lab):
    said = lab.tenure("replace", "--ranks", 2, "--microbatch", 2).stdout
    assert "ranks: 1 → 2" in said and "microbatch: 4 → 2" in said
    assert lab.client.replace().wait(60)["changes"] == []
    logged = next_row(lab)
    assert (logged["ranks"], logged["microbatch"], logged["replayed"]) == (2, 2, 0)
    assert "cannot share a batch" in lab.tenure("replace", "--ranks", 9, expect=1).stdout
    with pytest.raises(tenure.RequestFailed) as raised:
        lab.client.replace(microbatch=0).wait(60)
    assert raised.value.exit_status == 2


def test_workers_are_started_and_parked(lab):
    lab.tenure("workers", 2)
    wait_for(lambda: len(lab.pids("loader")) == 2 and all(lab.pids("loader")))
    lab.client.workers(1).wait(60)
    lab.until(lambda status: "parked" in [actor["state"] for actor in status["actors"]])
    advance(lab)


def test_running_out_of_memory_halves_the_microbatch_without_spending_retries(lab):
    before = len(lab.events("halved"))
    lab.client.pause().wait(60)
    edit(lab, FITS=1)
    lab.client.replace(microbatch=8).wait(60)
    lab.client.resume().wait(60)
    assert advance(lab)["microbatch"] == 1
    halvings = lab.events("halved")[before:]
    assert [event["microbatch"] for event in halvings] == [4, 2, 1]
    assert "batch norm and dropout" in halvings[0]["message"]


def test_new_code_that_needs_more_memory_is_halved_too(lab):
    edit(lab, FITS=2)
    assert "halved to 2" in lab.client.replace().wait(60)["message"]


def test_at_microbatch_one_it_fails_with_the_shortfall(lab):
    lab.client.pause().wait(60)
    edit(lab, FITS=0)
    lab.client.replace().wait(60)
    lab.client.resume().wait(60)
    assert "short)" in lab.until(lambda status: status["state"] == "held")["failure"]
    cost = lab.client.report().incarnations[-1]
    assert cost.outcome == "failed" and 0 < cost.host_shortfall_bytes < 1 << 50


def test_a_full_disk_warns_keeps_the_older_checkpoints_and_lets_training_go_on(lab):
    lab.client.checkpoint().wait(60)
    before = sorted((lab.dir / "checkpoints").iterdir())
    helpers = lab.client.status()["helpers"]
    templates = [psutil.Process(h["pid"]) for h in helpers if h["name"].startswith("template-")]
    limits = templates[0].rlimit(psutil.RLIMIT_FSIZE)
    # The checkpoint I/O process inherits this limit, and its write fails half-way.
    for template in templates:
        template.rlimit(psutil.RLIMIT_FSIZE, (1000, limits[1]))
    advance(lab)
    said = lab.tenure("checkpoint", expect=1).stdout
    for template in templates:
        template.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert "File too large" in said
    assert "the older ones are kept" in lab.events("warning")[-1]["message"]
    assert sorted((lab.dir / "checkpoints").iterdir()) == before
    advance(lab)
    lab.client.checkpoint().wait(60)


def test_replacements_leak_nothing(lab):
    def is_quiet(status):
        """What has just been forked or killed may take a moment to come or go."""
        known = {each["pid"] for each in (status, *status["actors"], *status["helpers"])}
        unknown = sum(process.pid not in known for process in lab.processes())
        return unknown <= 1 and all(each["pid"] for each in status["helpers"])  # The sweeper.

    def usage():
        lab.client.pause().wait(60)
        status = lab.until(is_quiet)
        processes = lab.processes()
        descriptors = sum(process.num_fds() for process in processes)
        memory = psutil.Process(status["pid"]).memory_info().rss
        lab.client.resume().wait(60)
        return len(processes), descriptors, memory

    before = usage()
    for version in range(REPLACEMENTS):
        edit(lab, VERSION=version)
        lab.client.replace().wait(60)
    after = usage()
    print("processes, descriptors and bytes:", before, after)
    assert after[0] == before[0]
    assert after[1] <= before[1] + 4  # A snapshot buffer or a connection may be on its way out.
    assert after[2] < before[2] + (8 << 20)


@pytest.fixture
def own_lab(tmp_path):
    with Lab(tmp_path) as lab:
        # Just before an evaluation nothing is loaded ahead, so nothing could be reused.
        lab.tenure("start", edit(lab, EVALUATE_EVERY=10**6), "--detach")
        advance(lab)
        lab.client.replace().wait(60)
        yield lab


@pytest.mark.slow
def test_logs_follow_to_the_end_and_the_report_outlives_the_run(own_lab):
    lab = own_lab
    logs = subprocess.Popen(lab.argv("logs", "-f"), env=lab.env, stdout=subprocess.PIPE, text=True)
    assert logs.stdout.readline()
    advance(lab, 20)
    lab.tenure("stop")
    assert "stopped at step" in logs.communicate(timeout=60)[0]
    wait_for(lambda: not lab.processes())
    report = json.loads(lab.tenure("report", "--json").stdout)
    assert all(
        cost["runtime_s"] and cost["outcome"] != "running" for cost in report["incarnations"]
    )
    last, totals = report["incarnations"][-1], report["totals"]
    assert last["steps"] >= 20 and last["peak_host_bytes"] > 1 << 20
    assert last["host_shortfall_bytes"] is None
    assert totals["training_s"] > 0 and totals["snapshotting_s"] > 0 and totals["samples_reused"]
    assert "samples reused" in lab.tenure("report").stdout
    assert "no run is live" in lab.tenure("pause", expect=1).stdout
