"""Runs the test scripts, with Tenure and without, and reads what they leave."""

import csv
import json
from pathlib import Path

import attrs
import pytest
import torch
from once import shared_lab
from plain_runs import run_script
from safetensors.torch import load_file

from harness import JOBS

WITH_FRAMEWORKS = pytest.mark.preloaded(
    "lightning",
    "torch.utils.tensorboard",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.trainer",
)
"""The mark of every test that runs a script, so that all of them share one fork server."""


@attrs.frozen
class Framework:
    """A test script with its usual arguments. Each method takes further ones as `more`."""

    script: Path
    arguments: str
    random: str
    """What turns on dropout and shuffling."""
    faults: tuple = ("evaluation", "save", "step", "tail")

    def command(self, ranks, more=""):
        devices = f" --devices {ranks}" if self is LIGHTNING else ""
        return f"{self.arguments}{devices} {more}".split()

    def run(self, lab, ranks=1, more="", *options, script=None, expect=0):
        arguments = script or self.script, "--ranks", ranks, *options
        return lab.tenure("run", *arguments, "--", *self.command(ranks, more), expect=expect).stdout

    def start(self, lab, ranks=1, more="", *options, script=None):
        arguments = script or self.script, "--ranks", ranks, *options
        lab.start(*arguments, "--", *self.command(ranks, more), command="run")

    def run_plainly(self, lab, ranks=1, more=""):
        run_script(lab, ranks, self.script, *self.command(ranks, more))


TRAINER = Framework(
    JOBS / "trainer_script.py",
    "--output_dir out --per_device_train_batch_size 4 --gradient_accumulation_steps 2 "
    "--num_train_epochs 3 --learning_rate 0.01 --max_grad_norm 0.5 --warmup_steps 2 "
    "--logging_steps 3 --eval_strategy steps --eval_steps 4 --save_steps 4 --save_total_limit 2 "
    "--load_best_model_at_end --report_to tensorboard --use_cpu",
    "--dropout 0.2",
)
LIGHTNING = Framework(JOBS / "lightning_script.py", "", "--dropout 0.2 --shuffle")
BOTH = [pytest.param(TRAINER, id="trainer"), pytest.param(LIGHTNING, id="lightning")]


def undisturbed_on_two_ranks(tmp_path_factory, framework):
    """Returns the session's one lab in which the script has run with `random` and no fault."""
    name = f"{framework.script.stem}-on-two-ranks"
    return shared_lab(tmp_path_factory, name, lambda lab: framework.run(lab, 2, framework.random))


def edit(script, old, new):
    text = script.read_text()
    assert old in text
    script.write_text(text.replace(old, new))


def outcome(lab):
    """The weights, what the script told, its files, and what its loggers have."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = lab.path / "out"
    saved = out / "model.safetensors"
    weights = load_file(saved) if saved.exists() else torch.load(out / "weights.pt")
    (folder,) = {file.parent for file in out.rglob("events.out.*")}
    board = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    tags = (tag for tag in board.Tags()["scalars"] if not tag.endswith(("second", "runtime")))
    curves = {tag: [(e.step, e.value) for e in board.Scalars(tag)] for tag in tags}
    curves.pop("hp_metric", None)
    files = (file.relative_to(out) for file in out.rglob("*") if folder not in file.parents)
    tables = [list(csv.DictReader(file.open())) for file in out.rglob("metrics.csv")]
    return {
        "weights": weights,
        "told": json.loads((out / "told.json").read_text()),
        "files": sorted(str(file) for file in files if file.parts[0] != "runs"),
        "curves": curves,
        "tables": [[{k: float(v) for k, v in row.items() if v} for row in t] for t in tables],
    }


def assert_close(ours, theirs, path=""):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), path
        for key in ours:
            assert_close(ours[key], theirs[key], f"{path}/{key}")
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs), (path, ours, theirs)
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_close(*pair, f"{path}/{at}")
    elif isinstance(ours, float | torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6, msg=path)
    else:
        assert ours == theirs, path


def assert_same(ours, theirs):
    torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=0)
    assert ours | {"weights": None} == theirs | {"weights": None}


def fired(lab):
    return tuple(sorted(file.name.removeprefix("fired-") for file in lab.path.glob("fired-*")))
