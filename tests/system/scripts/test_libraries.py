"""The frameworks' subclasses and companions survive a kill, and the example scripts learn."""

import tempfile

import pytest
import torch
from script_runs import WITH_FRAMEWORKS, Framework, assert_close, fired

from harness import JOBS, ROOT, Lab

pytestmark = [WITH_FRAMEWORKS, pytest.mark.slow]


def leavings(lab):
    names = ("out", "outputs", "lightning_logs")
    return {name: sum(1 for _ in lab.path.glob(f"{name}/**/")) for name in names}


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("seq2seq", 1),
        ("seq2seq", 2),
        ("sft", 1),
        ("sft", 2),
        ("streamed", 1),
        ("with_hydra", 1),
        # The script imports its framework inside a function, which Tenure must notice.
        pytest.param("with_cli", 1, marks=pytest.mark.cold),
        pytest.param("fsdp", 2, marks=pytest.mark.sharded),
    ],
)
def test_a_killed_run_ends_as_the_plain_script_does(tmp_path, kind, ranks):
    script = Framework(JOBS / "library_scripts.py", kind, "")
    with (
        tempfile.TemporaryDirectory() as short_path,
        Lab(tmp_path / "plain") as plain,
        Lab(tmp_path / "ours") as lab,
    ):
        # The script's own DataLoader makes a socket in TMPDIR, and a socket's path is limited.
        lab.env["TMPDIR"] = short_path
        script.run_plainly(plain, ranks)
        script.run(lab, ranks, "kill", "--policy", "snapshot_every=2")
        assert fired(lab) == ("step",)
        assert not lab.events("warning")
        assert_close(*(torch.load(each.path / "weights.pt") for each in (lab, plain)))
        assert leavings(lab) == leavings(plain)


def test_the_trainer_example_lowers_a_pretrained_models_loss(tmp_path):
    with Lab(tmp_path) as lab:
        arguments = ["--output_dir", "out", "--max_steps", "12", "--block_size", "32"]
        lab.tenure("run", ROOT / "examples" / "trainer_lora.py", "--", *arguments)
        losses = [row["eval_loss"] for row in lab.metrics() if "eval_loss" in row]
        assert losses[-1] < losses[0]
        assert (lab.path / "out" / "adapter_model.safetensors").exists()
        assert not lab.events("warning")


def test_the_lightning_example_learns(tmp_path):
    with Lab(tmp_path) as lab:
        said = lab.tenure("run", ROOT / "examples" / "lightning_digits.py", "--ranks", 2).stdout
        assert max(row.get("accuracy", 0) for row in lab.metrics()) > 0.95
        assert "the best accuracy is" in said
        assert not lab.events("warning")
