"""The commands of "When the loss spikes" do what docs/experiments.md says."""

import re

import pytest

from harness import ROOT, Lab, read_lines, same_bits


@pytest.mark.preloaded
@pytest.mark.slow
def test_the_guide_finds_the_spike_and_both_cures_end_alike(tmp_path):
    page = (ROOT / "docs" / "experiments.md").read_text()
    section = page.split("\n## When the loss spikes\n")[1].split("\n## ")[0]
    blocks = re.findall(r"(?s)```sh\n(.*?)```", section)
    with Lab(tmp_path, "runs/spike") as lab, Lab(tmp_path, "runs/guarded") as guarded:
        (tmp_path / "examples").symlink_to(ROOT / "examples")
        start, look, replay, cure, guard = blocks
        lab.type_in(start)
        assert max(lab.metrics(), key=lambda row: row["loss"])["step"] == 209
        assert re.search(r"(?s)\b3333\b.*9999", lab.type_in(look))
        assert "as in the run" in lab.type_in(replay)
        assert "back at the end of step 208, by replay from 0" in lab.type_in(cure)
        assert lab.metrics()[-1]["loss"] < 0.1
        lab.type_in(guard)
        assert same_bits(lab.checkpoint()["state"], guarded.checkpoint()["state"])
        skipped, completed = read_lines(tmp_path / "told.jsonl")
        assert 3333 in [sample["index"] for sample in skipped["samples"]]
        assert completed["event"] == "completed"
