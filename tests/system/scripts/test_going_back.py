"""Rewinds, skips and a look at a past step work under `tenure run`."""

import pytest
from script_runs import BOTH, WITH_FRAMEWORKS, outcome
from spiky_runs import contents, pause_at

from harness import Lab, same_bits

pytestmark = [WITH_FRAMEWORKS, pytest.mark.slow]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("framework", BOTH)
def test_a_skip_gives_the_bits_of_one_from_the_start(tmp_path, framework, ranks):
    def run(lab, *options):
        return framework.run(lab, ranks, framework.random, *options)

    with Lab(tmp_path / "early") as early, Lab(tmp_path / "late") as late:
        run(late, "--policy", "checkpoint_every=2")
        epoch_steps = late.events("started")[0]["epoch_steps"] or 4
        unskipped, last = outcome(late), late.client.status()["step"]
        skip = "--skip", f"{epoch_steps}-{epoch_steps + 1}"  # The end of an epoch, and a start.
        before = contents(late.dir) | contents(late.path / "out")
        assert "step 3 has run again" in late.tenure("replay", 3).stdout
        late.tenure("samples", 3, "--save", "batch.pt")
        assert contents(late.dir) | contents(late.path / "out") == before
        assert "not exact" not in late.tenure("rewind", epoch_steps - 1, *skip).stdout
        run(late)

        framework.start(early, ranks, f"{framework.random} --gates 1")
        pause_at(early, 1)
        early.tenure("rewind", 0, *skip)
        early.tenure("resume")
        early.finish()

        for lab in (early, late):
            assert lab.client.status()["step"] == last
            assert len(lab.events("skipped")) == 2
        assert same_bits(outcome(early)["weights"], outcome(late)["weights"])
        assert not same_bits(outcome(late)["weights"], unskipped["weights"])
        assert outcome(late)["told"] == outcome(early)["told"]
        assert outcome(late)["told"].keys() == unskipped["told"].keys()
