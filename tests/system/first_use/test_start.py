"""`tenure start` trains the job files that people write, and shows them what they need to see."""

import contextlib
import itertools
import os
import pty
import re
import runpy
import subprocess
import sys

import pytest
import torch

from harness import JOBS, ROOT, Lab

pytestmark = pytest.mark.preloaded


@pytest.mark.cold
def test_the_weights_are_those_of_a_plain_full_batch_loop(tmp_path):
    plain = runpy.run_path(str(JOBS / "plain_loop.py"))
    model, optimizer = plain["build"]()
    for _ in range(3):
        for x, y in torch.utils.data.DataLoader(plain["data"](), 10):
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    with Lab(tmp_path) as lab:
        lines = lab.tenure("start", JOBS / "plain_loop.py", "--slots", 10).stdout.splitlines()
        torch.testing.assert_close(
            lab.checkpoint()["state"]["model"], model.state_dict(), rtol=0, atol=1e-12
        )
    assert lines[0] == (
        "tenure: batches of 10 on 1 rank, in 3 microbatches of up to 4; "
        "an epoch is 5 steps, and its last has 7 samples"
    )
    assert re.match(r"step 15/15 .* samples/s", lines[-2])
    assert lines[-1].startswith("tenure: completed at step 15; saved ")
    kinds = [event["event"] for event in lab.events()]
    assert (kinds[0], kinds[-1]) == ("started", "completed")


def test_the_quick_start_learns_and_shows_a_bar_on_a_terminal(tmp_path):
    with Lab(tmp_path) as lab:
        screen, terminal = pty.openpty()
        process = subprocess.Popen(
            lab.argv("start", ROOT / "examples" / "quickstart.py"),
            env=lab.env | {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"},
            stdout=terminal,
            stderr=terminal,
        )
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # How a terminal says that nobody writes to it any more.
            while data := os.read(screen, 1 << 16):
                shown += data
        os.close(screen)
        assert process.wait() == 0, shown
        assert lab.metrics()[-1]["loss"] < lab.metrics()[0]["loss"] / 1000
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode())
    assert re.search(r"━+ step 785/785 .* samples/s .* loss ", text)
    assert "completed at step 785" in text.splitlines()[-1]
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l")  # The cursor is back.


@pytest.mark.slow
def test_the_streamed_language_model_learns_and_its_state_is_exact(tmp_path):
    example, shards = ROOT / "examples" / "streamed_lm.py", tmp_path / "shards"
    with Lab(tmp_path) as lab:
        lab.tenure("start", example, "--steps", 8, "--workers", 1, "--", "--shards", shards)
        first, *_, last = lab.metrics()
        assert last["held_out_loss"] < first["loss"] - 1
        assert [lane["position"] for lane in lab.client.status()["lanes"]] == [128] * 4
        assert lab.events("warning") == []
    packed = runpy.run_path(str(example))["PackedShards"]
    whole = torch.stack(list(packed(shards, "held-out")))
    for position in (1, 100, len(whole) - 100):
        stream, resumed = packed(shards, "held-out"), packed(shards, "held-out")
        before = list(itertools.islice(stream, position))
        resumed.load_state_dict(stream.state_dict())
        assert torch.equal(torch.stack([*before, *resumed]), whole)


@pytest.mark.slow
def test_a_script_with_neighbours_spaces_and_ragged_endless_samples(tmp_path):
    neighbour = """
        import dataclasses, torch

        @dataclasses.dataclass
        class Text:
            id: int
            tokens: torch.Tensor

        class Texts:
            def __getitem__(self, index):
                return Text(index, torch.full((500_000 if index == 21 else 500 + index,), index))
    """
    script = """
        import pathlib, sys, faults, tenure
        from texts import Texts

        def train(run):
            from lazy.part import WORD
            for step in run.steps():
                for batch in step.microbatches():
                    assert all((text.tokens == text.id).all() for text in batch)
                    print(WORD, sys.argv[1:], step.number, max(len(t.tokens) for t in batch))
                if step.number == 4 and faults.first_time("kill"):
                    for file in pathlib.Path(__file__).parent.rglob("*.py"):
                        file.write_text("half saved (")
                    faults.inflict("kill")

        mine = tenure.Job(train=train, data=Texts(), collate=list, batch_size=4, steps=8)
        if __name__ == "__main__":
            mine.main()
    """
    with Lab(tmp_path) as lab:
        lab.write(neighbour, "my project/texts.py")
        lab.write("WORD = 'hello'", "my project/lazy/part.py")
        lab.write(script, "my project/my job.py")
        command = [sys.executable, "my project/my job.py", "--steps", "a b"]
        result = subprocess.run(command, cwd=lab.path, env=lab.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "the dataset is endless" in result.stdout
    assert "killed by SIGKILL; continued" in result.stdout
    assert "hello ['--steps', 'a b'] 6 500000\n" in result.stdout
    assert "hello ['--steps', 'a b'] 8 531\n" in result.stdout
    assert (tmp_path / "runs" / "my job-mine" / "events.jsonl").exists()


@pytest.mark.cold
@pytest.mark.slow
def test_a_job_whose_import_spoils_forking_says_so_and_still_recovers(tmp_path):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import faults, torch, tenure

        POOL = ThreadPoolExecutor(1)
        DATA = POOL.submit(torch.rand, 8).result()

        def train(run):
            for step in run.steps():
                for batch in step.microbatches():
                    assert POOL.submit(batch.equal, DATA).result()
                if step.number == 2 and faults.first_time("kill"):
                    faults.inflict("kill")

        job = tenure.Job(train=train, data=DATA, batch_size=8, steps=3, shuffle=False)
    """
    with Lab(tmp_path) as lab:
        assert lab.tenure("start", lab.write(source)).stdout.count("restarts will be slower") == 1
        assert [event["cause"] for event in lab.events("failure")] == ["killed by SIGKILL"]
        assert not lab.events("warning")


FAILING = """
    import faults, tenure

    def train(run):
        faults.note("incarnations", "one")
        for step in run.steps():
            if step.number == 3:
                {}
                raise ValueError("a bug of mine")

    job = tenure.Job(train=train, data=range(8), batch_size=2, steps=4)
"""


def test_a_repeated_failure_shows_the_users_own_traceback_once(tmp_path):
    with Lab(tmp_path) as lab:
        output = lab.tenure("start", lab.write(FAILING.format("")), expect=1).stdout
        assert (lab.path / "incarnations").read_text().split() == ["one"] * 4
        assert output.count("Traceback") == output.count('  File "') == 1
        assert 'raise ValueError("a bug of mine")' in output
        assert "(4 failures in a row)" in output
        assert lab.tenure("status").stdout.startswith("failed")


def test_inline_stops_at_a_breakpoint_and_does_not_retry(tmp_path):
    with Lab(tmp_path) as lab:
        lab.env.pop("PYTHONBREAKPOINT", None)
        job = lab.write(FAILING.format("breakpoint()"))
        typed = "p step.number * 111, __import__('psutil').Process().children()\ncontinue\n"
        output = lab.tenure("start", job, "--inline", expect=1, input=typed).stdout
        assert "(Pdb) (333, [])" in output
        assert "failed in step 3 (forward): ValueError: a bug of mine" in output
        assert (lab.path / "incarnations").read_text() == "one\n"
        assert lab.tenure("status").stdout.startswith("failed")


def test_a_package_may_replace_itself_as_it_is_imported(tmp_path):
    package = """
        import importlib, os, sys
        del sys.modules["swapped"]
        sys.path.insert(0, os.path.join(os.path.dirname(__file__), "native"))
        importlib.import_module("swapped")
    """
    job = """
        import swapped, tenure
        def train(run):
            for step in run.steps():
                print("the answer is", swapped.ANSWER)
        job = tenure.Job(train=train, data=range(4), batch_size=4, steps=1, workers=1)
    """
    with Lab(tmp_path) as lab:
        lab.write(package, "swapped/__init__.py")
        lab.write("ANSWER = 42", "swapped/native/swapped.py")
        assert "the answer is 42" in lab.tenure("start", lab.write(job)).stdout
