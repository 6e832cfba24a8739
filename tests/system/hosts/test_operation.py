"""Requests on any host act on the whole run."""

import asyncio
import json
import pickle
import signal

import psutil
import pytest
from cluster import Hosts
from operating import advance, edit, next_row, notes, same_state

from harness import Lab, wait_for
from tenure import RequestFailed
from tenure.actors.hosts.client import InboxClient, dial
from tenure.actors.hosts.protocol import StoreAddress
from tenure.supervisor.hosts.key import certificate_for, shared_key
from tenure.supervisor.plan import default_workers
from tenure.tui.app import Dashboard


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("live"), 2) as hosts:
        hosts.edit()
        hosts.start_all()
        advance(hosts[1])
        yield hosts


def generations(hosts):
    return [lab.client.status()["generation"] for lab in hosts.labs]


def test_the_status_and_the_dashboard_show_every_host(live):
    for node, lab in enumerate(live.labs):
        status = lab.until(lambda status: all(host["step"] for host in status["hosts"]))
        assert (status["nodes"], status["node"], status["ranks"]) == (2, node, 2)
        assert [(host["node"], host["ranks"], host["pid"]) for host in status["hosts"]] == [
            (n, [n], live[n].process.pid) for n in (0, 1)
        ]
        assert all(
            lease["first"] % 8 == 4 * node for lease in status["leases"] if not lease["source"]
        )
        assert all(str(each.dir) in lab.tenure("status").stdout for each in live.labs)
    assert "Hosts 2/2" in live[1].tenure("top", "--once").stdout

    async def look():
        app = Dashboard(live[1].client)
        async with app.run_test(size=(80, 24)) as pilot:
            while len((panel := app.overview.query_one("#hosts")).lines) < 2:
                await pilot.pause(0.05)
            await pilot.press("down")  # This opens the details, unless they are open.
            await pilot.pause()
            names = ("#slots", "#actors", "#leases", "#memory")
            heights = [app.overview.query_one(name).size.height for name in names]
            return [line.plain for line in panel.lines], heights

    lines, heights = asyncio.run(look())
    assert [f"ranks {node}" in line for node, line in enumerate(lines)] == [True, True]
    assert min(heights) >= 2


def test_the_store_listens_on_the_rendezvous_address_alone(live):
    sockets = [each for each in psutil.net_connections("inet") if each.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets if each.laddr.port == live.port} == {"127.0.0.1"}


def test_nothing_from_the_store_is_unpickled_and_garbage_there_does_no_harm(live, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    certificate = certificate_for(shared_key(live[0].env))
    meeting = StoreAddress("127.0.0.1", live.port, "test", certificate)
    mail = InboxClient(dial(meeting), meeting)
    before, inbox = len(live[0].events("failure")), "leader"
    strange = json.dumps({"from": "x", "message": ["Trap", {}]}).encode()
    for body in (pickle.dumps(Trap()), b"", b"[]", b"[1, [7]]", b"null", strange, b"[" * 10**5):
        for addressee in (b"", b"s", b"c"):
            mail.push(inbox, addressee + body)
    mail.flush()
    wait_for(lambda: "ignored an unreadable message" in live[0].output)
    advance(live[0])
    assert not (tmp_path / "sprung").exists()
    assert len(live[0].events("failure")) == before


@pytest.mark.parametrize("node", [0, 1])
def test_a_repeated_node_rank_is_refused_and_the_run_goes_on(live, tmp_path, node):
    with Lab(tmp_path) as lab:
        output = lab.tenure("start", edit(lab), *live.flags(node), expect=2).stdout
    assert f"node rank {node}" in output
    assert "repeated" in output
    advance(live[1])
    assert not live[0].events("host_lost")


@pytest.mark.parametrize("node", [0, 1])
def test_pause_checkpoint_and_resume(live, node):
    step = live[node].client.pause().wait()["step"]
    for lab in live.labs:
        status = lab.until(lambda status: status["state"] == "paused")
        assert (status["step"], lab.pids("consumer")) == (step, [None])
    assert str(live[node].dir) in live[node].tenure("checkpoint").stdout
    assert [lab.checkpoint()["tenure"]["step"] for lab in live.labs] == [step, step]
    assert same_state(*(lab.checkpoint() for lab in live.labs))
    live[1 - node].tenure("resume")
    assert advance(live[node])["step"] > step


def test_a_checkpoint_of_a_running_run_is_written_on_every_host(live):
    step = live[1].client.checkpoint().wait()["step"]
    assert all(lab.checkpoint()["tenure"]["step"] >= step for lab in live.labs)


def test_code_that_only_one_host_has_is_refused(live):
    before = generations(live)
    edit(live[1], LR=0.5)
    output = live[1].tenure("replace", expect=1).stdout
    assert "the job code (job.py) differs between host 1 and host 0" in output
    live[1].write("def broken(:")
    assert "host 1: importing" in live[0].tenure("replace", expect=1).stdout
    advance(live[0])
    assert generations(live) == before


def test_a_relayed_request_that_raises_fails_alone(live):
    with pytest.raises(RequestFailed, match="File name too long"):
        live[1].client.replace(job=live[1].path / ("x" * 300)).wait()
    advance(live[1])


def test_code_that_fails_on_one_host_is_rolled_back_on_all(live):
    before, version = generations(live), next_row(live[0])["version"]
    for lab in live.labs:
        path = edit(lab, VERSION=77)
        broken = 'break_in("step" if run.rank else "never", step.number)'
        source = path.read_text().replace('break_in("step", step.number)', broken)
        path.write_text(source.replace('BROKEN = ""', "BROKEN = 'step'"))
    output = live[0].tenure("replace", expect=1).stdout
    assert "rank 1 failed" in output
    assert "RuntimeError: broken step" in output
    assert [bool(notes(lab, "broken")) for lab in live.labs] == [False, True]
    assert next_row(live[0])["version"] == version
    assert live[0].client.status()["totals"]["failures"] == 1
    assert generations(live) == before


def test_a_replacement_takes_over_on_all_hosts_and_one_that_comes_back_gets_it_too(live):
    workers = [lab.pids("loader") for lab in live.labs]
    live.edit(VERSION=2)
    assert "edited job.py" in live[1].tenure("replace", "--ranks", 2, "--", "new").stdout
    row = next_row(live[0])
    assert (row["version"], row["ranks"], row["arguments"], row["loaded_by"]) == (2, 4, 1, 1)
    assert [lab.pids("loader") for lab in live.labs] == workers
    assert generations(live) == [2, 2]

    step = live[0].client.pause().wait()["step"]
    live.kill(1)
    live.start(1)
    live[1].until(lambda status: (status.get("snapshot") or {}).get("step") == step)
    assert "the workers of host 1 run the present code" in live[0].output
    live[1].client.resume().wait()
    advance(live[1])
    row = next_row(live[0])
    assert (row["version"], row["ranks"], row["arguments"]) == (2, 4, 1)
    assert generations(live) == [2, 2]


def test_new_data_and_another_number_of_workers_reach_every_host(live):
    live.edit(VERSION=3, WORKERS=9)
    live[1].tenure("replace", "--data", "--ranks", 1)
    assert next_row(live[0])["loaded_by"] == 3
    assert [lab.client.status()["workers"] for lab in live.labs] == [9, 9]
    live.edit(VERSION=3, WORKERS=None)
    live[0].tenure("replace")
    assert [lab.client.status()["workers"] for lab in live.labs] == [default_workers()] * 2


def test_one_host_running_out_of_memory_halves_the_microbatch_on_all(live):
    for lab in live.labs:
        path = edit(lab, FITS=2)
        path.write_text(path.read_text().replace("if FITS is not None", "if run.rank"))
    live[0].tenure("replace", "--ranks", 1)
    assert next_row(live[0])["microbatch"] == 2
    assert [lab.client.status()["microbatch"] for lab in live.labs] == [2, 2]
    assert [event["rank"] for event in live[0].events("failure")][-1] == 1


@pytest.mark.slow
def test_a_held_run_is_mended_from_any_host_and_a_signal_to_one_stops_all(tmp_path):
    with Hosts(tmp_path, 2, "--hold") as hosts:
        hosts.edit(BROKEN="step", BROKEN_FROM=4)
        hosts.start_all()
        status = hosts[1].until(lambda status: status["state"] == "held")
        assert "broken step" in status["failure"]
        hosts.edit()
        hosts[1].tenure("replace")
        advance(hosts[1])
        hosts[1].process.send_signal(signal.SIGTERM)
        assert all("stopped at step" in output for output in hosts.finish())
        assert same_state(*(lab.checkpoint() for lab in hosts.labs))
