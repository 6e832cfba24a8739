"""Edits and follows a copy of `jobs/operated.py`."""

import re

from harness import JOBS, Lab, same_bits, wait_for


def edit(lab, name="job.py", **constants):
    """Writes the job with these constants, and with its own values for all the others."""
    source = (JOBS / "operated.py").read_text()
    for key, value in constants.items():
        source, found = re.subn(rf"(?m)^{key} = .*$", f"{key} = {value!r}", source)
        assert found == 1, key
    return lab.write(source, name)


def advance(lab, steps=2):
    step = lab.until(lambda status: status["state"] == "running")["step"]
    return lab.until(lambda status: status["step"] >= step + steps)


def row(lab, step, phase="train"):
    def find():
        return [row for row in lab.metrics() if (row["step"], row["phase"]) == (step, phase)]

    (found,) = wait_for(find)
    return found


def next_row(lab):
    return row(lab, lab.client.status()["step"] + 2)


def notes(lab, name):
    path = lab.path / name
    return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []


def undisturbed(path, steps, **constants):
    """The last checkpoint and the metrics of a run that nobody touched."""
    with Lab(path) as lab:
        lab.tenure("start", edit(lab, PACE_S=0, STEPS=steps, **constants))
        return lab.checkpoint(), lab.metrics()


def same_state(left, right):
    return same_bits(left["state"], right["state"])
