"""The commands of "When the loss spikes" do what that page says, when typed into a shell."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, Lab, read_lines, same_bits


@pytest.mark.slow
def test_the_guide_finds_the_spike_and_both_cures_end_alike(tmp_path):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs" / "spikes.md").read_text())
    with Lab(tmp_path, "runs/spike") as lab, Lab(tmp_path, "runs/guarded") as guarded:
        (tmp_path / "examples").symlink_to(ROOT / "examples")
        lab.env["PATH"] = f"{Path(sys.executable).parent}:{lab.env['PATH']}"

        def run(block):
            options = {"cwd": tmp_path, "env": lab.env, "capture_output": True, "text": True}
            done = subprocess.run(["bash", "-ec", block], **options)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        start, look, replay, cure, guard = blocks
        run(start)
        assert max(lab.metrics(), key=lambda row: row["loss"])["step"] == 209
        assert re.search(r"(?s)\b3333\b.*9999", run(look))
        assert "as in the run" in run(replay)
        assert "back at the end of step 208, by replay from 0" in run(cure)
        assert lab.metrics()[-1]["loss"] < 0.1
        run(guard)
        assert same_bits(lab.checkpoint()["state"], guarded.checkpoint()["state"])
        skipped, completed = read_lines(tmp_path / "told.jsonl")
        assert 3333 in [sample["index"] for sample in skipped["samples"]]
        assert completed["event"] == "completed"
