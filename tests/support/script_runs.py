"""Runs the test scripts, with Tenure and without, and reads what they leave."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import torch
from safetensors.torch import load_file

from harness import JOBS


@attrs.frozen
class Framework:
    script: Path
    arguments: str
    random: str
    """What turns on dropout and shuffling."""
    faults: tuple = ("evaluation", "save", "step", "tail")

    def command(self, ranks, more=""):
        devices = f" --devices {ranks}" * (self is LIGHTNING)
        return f"{self.arguments}{devices} {more}".split()

    def run(self, lab, ranks=1, more="", *options, script=None, expect=0):
        arguments = script or self.script, "--ranks", ranks, *options
        return lab.tenure("run", *arguments, "--", *self.command(ranks, more), expect=expect).stdout

    def start(self, lab, ranks=1, more="", *options, script=None):
        arguments = script or self.script, "--ranks", ranks, *options
        lab.start(*arguments, "--", *self.command(ranks, more), command="run")

    def run_plainly(self, lab, ranks=1, more=""):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*launcher, f"--nproc-per-node={ranks}"] * (ranks > 1)
        command = [sys.executable, *launcher, self.script, *self.command(ranks, more)]
        environment = lab.env | {"GLOO_SOCKET_IFNAME": "lo"}
        environment["TMPDIR"] = "/tmp"  # A DataLoader makes a socket there, whose path is limited.
        subprocess.run(command, cwd=lab.path, env=environment, check=True)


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
    torch.testing.assert_close(ours.pop("weights"), theirs["weights"], rtol=0, atol=0)
    assert ours == {name: value for name, value in theirs.items() if name != "weights"}


def fired(lab):
    return tuple(sorted(file.name.removeprefix("fired-") for file in lab.path.glob("fired-*")))
