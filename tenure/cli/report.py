"""This module is the command `tenure report`, which says where a run's time and memory went."""

import json
import sys
import warnings
from collections import Counter
from collections.abc import Iterator

from tenure.cli.options import AsJson, BareRun, RunDir, RunName, chosen_run
from tenure.cli.show import OUTCOMES, counted, table
from tenure.data.slots.memory import format_bytes
from tenure.supervisor.records.console import printable
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.reports import Incarnation, Report


def report(
    run: BareRun = None, name: RunName = None, run_dir: RunDir = None, as_json: AsJson = False
) -> None:
    """Show where a run's time went, how much memory it took, and what each failure cost.

    The table has a row for each life of a training process, so a restart adds one for each rank.
    The times below it are rank 0's. This also works after the run has ended.

    A script counts as evaluating while it makes forward passes in eval mode, or in a loop with
    gradients off, unless those come before the update in every step, as a teacher model's do.
    """
    client = chosen_run(name, run_dir, run, only_looks=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = client.report()
    for warning in caught:
        print(f"tenure: warning: {warning.message}", file=sys.stderr)
    if as_json:
        return print(json.dumps(found.to_json(), indent=2))
    folder = RunFolder(client.dir)
    lines = report_lines(found, is_script=bool(folder.recorded().keys() & {"launcher", "script"}))
    print(printable("\n".join([f"The run {folder.name}, in {folder.path}", "", *lines])))


def report_lines(found: Report, *, is_script: bool) -> Iterator[str]:
    """Yields what `tenure report` prints below its heading."""
    if not found.incarnations:
        yield "Nothing is recorded. It has not trained yet, or only with --inline."
        return
    rows = list(map(_row, found.incarnations))
    if len({row["code_version"] for row in rows}) == 1:
        rows = [row | {"code_version": None} for row in rows]
    columns = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    yield from table(columns, ([row[key] for key in columns] for row in rows))
    yield ""
    yield from _time_lines(found, is_script)
    yield from _restart_lines(found, is_script)
    first = next((c for c in found.incarnations if c.outcome == "failed" and c.detail), None)
    if first and first.detail:
        yield f"\nThe first error, in {first.actor}:\n{first.detail.rstrip()}"


def _time_lines(found: Report, is_script: bool) -> Iterator[str]:
    totals = found.totals
    parts: Counter[str] = Counter()
    for cost in found.incarnations:
        if not cost.rank:  # The ranks recover side by side, so rank 0's time is the run's.
            parts.update(cost.recovery_parts or {})
    spent = {
        "training": (totals.training_s, ""),
        "evaluating": (
            totals.evaluating_s,
            counted(totals.evaluations, "evaluation") if totals.evaluations else "",
        ),
        "waiting for data": (totals.waiting_s, ""),
        "saving the state": (totals.snapshotting_s, ""),
        "recovering": (
            totals.recovering_s,
            ", ".join(f"{part} {seconds:.2f} s" for part, seconds in parts.items()),
        ),
    }
    if is_script:  # Its loading is a part of its steps.
        del spent["waiting for data"]
    for activity, (seconds, note) in spent.items():
        yield f"{activity:16} {seconds:9,.2f} s" + (f"  ({note})" if note else "")


def _restart_lines(found: Report, is_script: bool) -> Iterator[str]:
    totals = found.totals
    if totals.failures or totals.steps_replayed or totals.samples_reused:
        facts = [counted(totals.failures, "failure")]
        facts.append(f"{counted(totals.steps_replayed, 'step')} trained again")
        if not is_script:
            facts.append(f"{totals.samples_reused:,} samples reused without loading them again")
        yield "\n" + ", ".join(facts)
    if totals.losses_compared:
        yield (
            f"losses that were computed again after a restart: {totals.losses_compared:,}, of "
            f"which {totals.losses_differing:,} differed"
        )


def _row(cost: Incarnation) -> dict[str, object]:
    gpus = cost.gpus or []
    outcome = OUTCOMES.get(cost.outcome or "", cost.outcome or "-")
    if cost.cause and cost.cause != cost.outcome:
        if cost.phase:
            outcome += f" at step {cost.step} ({cost.phase})"
        outcome += f": {cost.cause}"
    for shortfall in [cost.host_shortfall_bytes] + [gpu.shortfall_bytes for gpu in gpus]:
        if shortfall:
            outcome += f" ({format_bytes(shortfall)} short)"
    on_gpus = [f"{format_bytes(g.peak_bytes)} ({g.peak_percent}%)" for g in gpus if g.peak_bytes]
    return {
        "process": cost.actor,
        "code_version": cost.generation,
        "steps": cost.steps,
        "time": None if cost.runtime_s is None else f"{cost.runtime_s:.1f} s",
        "peak_ram": format_bytes(cost.peak_host_bytes) if cost.peak_host_bytes else None,
        "peak_gpu": ", ".join(on_gpus) or None,
        "outcome": outcome,
    }
