"""This module times a recovery with real models, from SIGKILL to the end of the next new step.

It compares Tenure with `torchrun`, whose caches are warm. The default standby is a fork in a run's
first minute, and warm after that. Both are timed, with that minute made endless or left out.
"""

import contextlib
import json
import statistics
import time
from itertools import pairwise

import psutil
from driving import Command, Figures, Running, restarting, running, tenure, wait_for

from tenure import connect

_FORKING = "Tenure, in the first minute"


def _contenders(kind: str, ranks: int) -> dict[str, Command]:
    def start(*options: str, **limits: float) -> Command:
        command = tenure("real_job.py", "--ranks", ranks, *options, args=(kind,))
        return lambda scratch: ["env", f"TENURE_LIMITS={json.dumps(limits)}", *command(scratch)]

    return {
        "Tenure, warm": start("--standby", "warm"),
        "Tenure": start(warm_after_s=0),
        _FORKING: start(warm_after_s=1e9),
    }


def real_recovery(kind: str, ranks: int, figures: Figures, kills: int = 3) -> None:
    label, step_s = f"{kind} on {ranks} rank(s)", 0.0
    whole = figures[f"{label}: SIGKILL to next new step, s"]
    beyond = figures[f"{label}: the same, less the steps themselves, s"]

    def kill(name: str, run: Running) -> None:
        whole[name].append(run.kill_rank_0())
        beyond[name].append(whole[name][-1] - run.steps_in_recovery() * step_s)

    for name, command in _contenders(kind, ranks).items():
        with running(command) as run:
            for _ in range(kills):
                step_s = _settle(run, is_warm=name != _FORKING)
                kill(name, run)
            if name == "Tenure, warm":
                figures[f"{label}: a step, s"]["Tenure"].append(step_s)
                _replace(run, figures[f"{label}: gap between steps at a warm replace, s"])
            note_parts(run, kills, figures[f"{label}: {name}, as reported by part, s"])
    peer = restarting(ranks, "real_job.py", lambda scratch: [kind, scratch / "checkpoint.pt"])
    with running(peer) as run:
        for _ in range(min(kills, 2)):
            run.until(lambda step: step.step > 1)
            wait_for(lambda: not (run.dir.parent / "checkpoint.pt.partial").exists())
            kill("torchrun", run)


def _settle(run: Running, is_warm: bool) -> float:
    """Waits until the last restart is over. Returns a step's time, with its snapshot."""
    run.until(lambda step: True)
    if is_warm:
        wait_for(lambda: connect(run.dir).status()["standby"] == "ready")
    _await_idle_helpers(run)
    first = len(run.read())
    run.until(lambda step: len(run.steps) >= first + 4)
    step_s = statistics.median(b.at_s - a.at_s for a, b in pairwise(run.steps[first:]))
    time.sleep(step_s / 3)
    return step_s


def _await_idle_helpers(run: Running) -> None:
    """Waits for the template, which after a first step imports what the consumer had to."""
    status = connect(run.dir).status()
    actors = {each["pid"] for each in status["actors"]}

    def is_idle() -> bool:
        family = psutil.Process(status["pid"]).children(recursive=True)
        with contextlib.suppress(psutil.Error):
            helpers = [(each, sum(each.cpu_times())) for each in family if each.pid not in actors]
            time.sleep(0.5)
            return sum(sum(each.cpu_times()) - before for each, before in helpers) < 0.03
        return False

    wait_for(is_idle)


def _replace(run: Running, row: dict[str, list[float]]) -> None:
    step_s, old = _settle(run, is_warm=True), run.steps[-1].pid
    connect(run.dir).replace().wait()
    last = max(at for at, step in enumerate(run.read()) if step.pid == old)
    row["Tenure"].append(run.steps[last + 1].at_s - run.steps[last].at_s)
    row["a step"].append(step_s)


def note_parts(run: Running, kills: int, row: dict[str, list[float]]) -> None:
    """Adds the parts of each recovery to the row, as Tenure has reported them."""
    wait_for(lambda: len(_recoveries(run)) == kills)
    for recovery in _recoveries(run):
        for part, seconds in recovery["parts"].items():
            row[part].append(seconds)


def _recoveries(run: Running) -> list[dict]:
    events = map(json.loads, (run.dir / "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "recovered"]
