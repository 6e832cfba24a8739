"""The dashboard shows a real run and acts on it. Textual's pilot presses the keys."""

import asyncio
import os
import signal
import tempfile
import time

import pytest
from spiky_runs import SPIKY, pause_at, seen

from harness import JOBS, Lab, gone
from tenure.tui.app import Dashboard

pytestmark = pytest.mark.preloaded
SHOWN = "[bold red]x[/nope]␛[2J"


def screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def see(pilot, *words):
    deadline = time.monotonic() + 60
    while not all(word in (text := screen_text(pilot.app)) for word in words):
        assert time.monotonic() < deadline, text
        await pilot.pause(0.05)
    return screen_text(pilot.app)


def drive(lab, script, size=(80, 24), **options):
    async def run():
        async with Dashboard(lab.client, **options).run_test(size=size) as pilot:
            await script(pilot)

    asyncio.run(run())


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("dashboard")) as lab:
        lab.start(JOBS / "watched.py")
        lab.until(lambda status: status["step"] > 5)
        yield lab


@pytest.mark.parametrize("size", [(80, 24), (120, 40), (200, 55)])
def test_every_panel_is_on_the_screen(lab, size):
    async def script(pilot):
        await see(pilot, "RUNNING", "d shows the details", "Slots", "frontier", "Leases", "Memory")
        curves = pilot.app.screen.query_one("#curves")
        calm_height = curves.size.height
        assert calm_height > size[1] // 2
        await pilot.press("d")
        text = await see(pilot, "×1", SHOWN, "samples/s", "of the time", "leased", "retained")
        assert curves.size.height < calm_height
        for word in ("Slots 96", "frontier", "limit", "free", "No GPU"):
            assert word in text
        for actor in lab.client.status()["actors"]:
            assert f"{actor['name']} " in text
            assert f" {actor['pid']} " in text
        assert any("⠀" < character <= "⣿" for character in text), "no curve is drawn"

    drive(lab, script, size)


def test_a_death_is_shown_with_its_cause_and_the_details_open(lab):
    async def script(pilot):
        await see(pilot, "d shows the details")
        os.kill(lab.pids("consumer")[0], signal.SIGKILL)
        await see(pilot, "killed by SIGKILL", "continued from step", "✕ restart", "last exit")
        await pilot.press("enter")
        await see(pilot, SHOWN, "Traceback")
        for words in (["killed by SIGKILL"], ["runtime_s", "peak_host_bytes"], ["watched.py"]):
            await pilot.press("right")
            await see(pilot, *words)

    drive(lab, script, (170, 45))


def test_the_form_replaces_or_shows_the_rollbacks_traceback(lab):
    async def script(pilot):
        await see(pilot, "RUNNING")
        await pilot.press("r", "4", "enter")
        await see(pilot, "took over", "microbatch: None → 4")
        (lab.path / "broken").touch()
        await pilot.press("enter")
        await see(pilot, "Not replaced", f"ValueError: {SHOWN}")
        await pilot.press("escape")
        await see(pilot, "generation 2", "▲ replacement")

    drive(lab, script, (170, 45))
    assert (lab.path / "fired-broken").exists()
    assert lab.client.status()["microbatch"] == 4


def test_keys_act_and_the_disruptive_ones_ask_first(lab):
    async def script(pilot):
        await see(pilot, "RUNNING")
        await pilot.press("up")
        for key, question in (("s", "Stop the run?"), ("k", "Restart consumer-0?"), ("p", "Pause")):
            await pilot.press(key)
            await see(pilot, question, "y yes")
            await pilot.press("n")
        assert lab.pids("consumer") == [consumer]
        await pilot.press("plus")
        await see(pilot, "loader-2")
        await pilot.press("minus")
        await see(pilot, "parked")
        await pilot.press("c")
        await see(pilot, "saved step-")
        await pilot.press("k", "y")
        await see(pilot, "restarted on request")
        assert gone(consumer)
        await pilot.press("p", "y")
        await see(pilot, "PAUSED")
        await pilot.press("p")
        await see(pilot, "RUNNING")
        await pilot.press("question_mark")
        await see(pilot, "Pause or resume", "the run goes on")

    (consumer,) = lab.pids("consumer")
    drive(lab, script, (120, 40))


def test_readonly_offers_no_action(lab):
    async def script(pilot):
        await see(pilot, "RUNNING", "leave")
        await pilot.press("s", "y", "p", "y", "k", "y", "plus", "r", "c", "question_mark")
        assert "Pause" not in await see(pilot, "This list")

    before = lab.events()
    drive(lab, script, readonly=True)
    assert lab.events() == before


def test_once_prints_a_frame_without_torch_or_escape_codes(lab):
    lab.env["PYTHONPROFILEIMPORTTIME"] = "1"
    output = lab.tenure("top", "--once").stdout
    del lab.env["PYTHONPROFILEIMPORTTIME"]
    assert all(word in output for word in ("RUNNING", "frontier", "loader-1", "No GPU", SHOWN))
    assert "\x1b" not in output
    assert " torch\n" not in output


@pytest.mark.slow
def test_it_waits_out_a_silent_run_shows_its_end_and_finds_it_again(tmp_path):
    async def script(pilot):
        await see(pilot, "RUNNING")
        lab.process.send_signal(signal.SIGSTOP)
        await see(pilot, "reconnecting")
        lab.process.send_signal(signal.SIGCONT)
        await pilot.press("s", "y")
        await see(pilot, "STOPPED", "No processes", SHOWN)
        lab.finish()
        lab.start(JOBS / "watched.py")
        await see(pilot, "RUNNING")

    with Lab(tmp_path) as lab:
        lab.start(JOBS / "watched.py")
        lab.until(lambda status: status["step"] > 5)
        drive(lab, script)


@pytest.mark.slow
def test_the_cursor_finds_a_spike_and_leads_to_its_samples_and_a_rewind(lab, tmp_path, monkeypatch):
    async def script(pilot):
        await see(pilot, "PAUSED", "loss")
        assert pilot.app.screen.query_one("#curves").size.height >= 7
        await pilot.press("f")
        await see(pilot, "step 209  loss 1")
        await pilot.press("l", "plus", "plus", "plus")
        await see(pilot, "steps 205 to 213  log")
        await pilot.press("right")
        await see(pilot, "step 210  loss")
        await pilot.press("left", "enter")
        await see(pilot, "The samples of step 209", f"832  {seen(209, spiked)[0]}")
        await pilot.press("escape", "w", "enter")
        await see(pilot, "back at the end of step 208", "209 will be skipped")
        await pilot.press("escape", "escape")
        job.write_text(job.read_text().replace("SCALE = 1.0", "SCALE = 0.5"))
        await pilot.press("r")
        await see(pilot, "-SCALE = 1.0", "+SCALE = 0.5", "--spikes 209")
        await pilot.press("tab", "tab", "end", *" --pace 0", "enter")
        await see(pilot, "took over", "edited job.py")
        await pilot.press("escape", "o")
        await see(pilot, "Compare with which runs?", "[ ] run")
        await pilot.press("enter")
        await see(pilot, "● spiked   ◇ run")
        await pilot.press(*"gggg")
        await see(pilot, "[bold red]")  # Only the other run has that curve.
        await pilot.press("n")
        await see(pilot, "RUNNING  run")

    with Lab(tmp_path, "spiked") as spiked:
        spiked.env["TMPDIR"] = lab.env["TMPDIR"]
        monkeypatch.setattr(tempfile, "tempdir", lab.env["TMPDIR"])
        for name in ("LAB", "LAB_MARK", "PYTHONPATH", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.setenv(name, spiked.env[name])
        job = spiked.write(SPIKY.read_text())
        arguments = "--steps", 999, "--gates", 300, "--spikes", 209
        spiked.start(job, "--policy", "checkpoint_every=200", "--", *arguments)
        pause_at(spiked, 300)
        drive(spiked, script)
        assert spiked.client.status()["args"][-2:] == ["--pace", "0"]
