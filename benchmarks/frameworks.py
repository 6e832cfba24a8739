"""This module measures `tenure run` beside the same script alone, and under `torchrun`."""

import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from driving import HERE, Command, Figures, Running, restarting, running

_SCRIPT = str(HERE / "framework_script.py")


def _supervised(kind: str) -> Command:
    def command(scratch: Path) -> list[str]:
        start = [sys.executable, "-m", "tenure", "run", _SCRIPT, "--run-dir", str(scratch / "run")]
        return [*start, "--", kind, str(scratch / "out")]

    return command


def _plain(kind: str) -> Command:
    return lambda scratch: [sys.executable, _SCRIPT, kind, str(scratch / "out")]


def _elastic(kind: str) -> Command:
    return restarting(1, _SCRIPT, lambda scratch: [kind, scratch / "out", "resume"])


def _between(run: Running) -> float:
    """Returns the mean time from an update to the next forward pass, after the first ten steps.

    That varies far less than the model's own time does.
    """
    lines = (run.dir.parent / "trace-moments").read_text().splitlines()[20:220]
    pairs = pairwise(map(str.split, lines))
    return statistics.mean(float(b[1]) - float(a[1]) for a, b in pairs if a[0] == "updated")


def framework(kind: str, figures: Figures) -> None:
    contenders = {"Tenure": _supervised, "the plain script": _plain, "torchrun": _elastic}
    for name, command in contenders.items():
        with running(command(kind)) as run:
            last = 10 if name == "torchrun" else 110
            run.until(lambda step, last=last: step.step > last)
            if name != "torchrun":
                # Ten steps are timed at once, so that snapshots count and a hiccup does not.
                times_s = [step.at_s for step in run.steps[10::10]]
                step_s = statistics.median(b - a for a, b in pairwise(times_s)) / 10
                figures[f"{kind}: step time, s"][name].append(step_s)
                figures[f"{kind}: from an update to the next step, s"][name].append(_between(run))
            for _ in range({"Tenure": 8, "torchrun": 2}.get(name, 0)):
                time.sleep(0.5)
                figures[f"{kind}: SIGKILL to next new step, s"][name].append(run.kill_rank_0())
