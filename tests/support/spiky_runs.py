"""Runs `jobs/spiky.py`, and reads what it leaves."""

import functools
import hashlib
import tempfile

from harness import JOBS, Lab, wait_for

SPIKY = JOBS / "spiky.py"


def weights(lab):
    import torch

    lab.tenure("export", lab.path / "weights.pt")
    return torch.load(lab.path / "weights.pt", weights_only=True)["state"]


@functools.cache
def reference(options="", arguments=""):
    """The last state and the metrics of a run that nobody touched."""
    with tempfile.TemporaryDirectory() as path, Lab(path) as lab:
        lab.tenure("start", SPIKY, *options.split(), "--", *arguments.split())
        return state(lab), lab.metrics()


def state(lab):
    is_sharded = any(path.is_dir() for path in lab.dir.glob("checkpoints/step-*"))
    return weights(lab) if is_sharded else lab.checkpoint()["state"]


def kept(lab):
    return sorted(int(path.stem[5:]) for path in lab.dir.glob("checkpoints/step-*"))


def reach_gate(lab, step):
    wait_for(lambda: (lab.path / f"at-{step}").exists() or lab.process.poll() is not None)
    assert lab.process.poll() is None, lab.output


def open_gate(lab, step):
    (lab.path / f"open-{step}").touch()


def pause_at(lab, step, *others):
    """Leaves the run paused at the end of a step that has a gate."""
    reach_gate(lab, step)
    pausing = lab.client.pause()
    lab.client.status()
    for each in (lab, *others):
        open_gate(each, step)
    return pausing.wait()["step"]


def seen(step, *labs):
    """The indices that the ranks last trained on in this step."""
    files = sorted((file for lab in labs for file in lab.path.glob("seen-*")), key=lambda f: f.name)
    rows = ([list(map(int, line.split())) for line in file.open()] for file in files)
    return [index for each in rows for index in [r for r in each if r[0] == step][-1][1:]]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
