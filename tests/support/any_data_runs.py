"""Runs `jobs/any_data.py`, and reads what it has noted."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from harness import JOBS, Lab, read_lines

JOB = JOBS / "any_data.py"
EVERY = list(range(61))


class Trained(NamedTuple):
    epoch: int
    ends_epoch: bool
    numbers: list[int]


def arguments(kind, **options):
    return ["--", kind, *(f"{name}={value}" for name, value in options.items())]


def start(lab, kind, *flags, expect=0, **options):
    """Runs the job to its end, and returns the output. The options are the job's arguments."""
    if "--fresh" not in flags:
        flags += ("--continue",)  # Otherwise a run folder refuses other arguments.
    return lab.tenure("start", JOB, *flags, *arguments(kind, **options), expect=expect).stdout


def finished(path, kind, *flags, **options):
    with Lab(path) as lab:
        start(lab, kind, *flags, **options)
    return lab


def steps(*labs):
    """What each step was last trained on, over all ranks."""
    found = defaultdict(list)
    files = (file for lab in labs for file in lab.path.glob("seen-*"))
    for file in sorted(files, key=lambda file: file.name):
        lines = itertools.groupby(read_lines(file), key=lambda line: (line[0], line[3]))
        for number, last in {key[0]: list(group) for key, group in lines}.items():
            found[number] += last
    return [
        Trained(*found[n][0][1:3], [each for line in found[n] for each in line[4]])
        for n in range(1, len(found) + 1)
    ]


def epochs(trained):
    """Returns each epoch's sample numbers, and checks that only its last step says it ends it."""
    groups = [list(group) for _, group in itertools.groupby(trained, key=lambda step: step.epoch)]
    assert [group[0].epoch for group in groups] == list(range(len(groups)))
    for group in groups:
        assert [step.ends_epoch for step in group] == [False] * (len(group) - 1) + [True]
    return [[number for step in group for number in step.numbers] for group in groups]


def fired(lab):
    """How often each planted fault has fired."""
    return {
        file.name.removeprefix("fired-"): len(read_lines(file)) for file in lab.path.glob("fired-*")
    }


def warnings(lab):
    return [event["message"] for event in lab.events("warning")]
