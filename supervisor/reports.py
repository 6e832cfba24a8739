"""This module has the cost reports: one for each consumer incarnation, and the run's totals.

Reports are stored in `reports.jsonl` and sent to clients, so one version of Tenure may read what
another wrote. For that reason every field is optional, and unknown fields are kept in `extra`.
"""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import attrs
import cattrs


@attrs.define(kw_only=True)
class _Extensible:
    """This is the base of a record that keeps unknown JSON keys, and writes them out again."""

    extra: dict[str, Any] = attrs.Factory(dict)

    @classmethod
    def from_json(cls, value: Any) -> Self:
        """Builds the record from parsed JSON. A null or missing field gets its default."""
        return _converter.structure(value, cls)

    def to_json(self) -> dict[str, Any]:
        """Returns the record as plain dicts and lists, with the keys of `extra` among its own."""
        value: dict[str, Any] = _converter.unstructure(self)
        return value


@attrs.define(kw_only=True)
class GpuCost(_Extensible):
    """A `GpuCost` is one incarnation's use of one GPU's memory."""

    uuid: str | None = None
    peak_bytes: int | None = None
    peak_percent: float | None = None
    shortfall_bytes: int | None = None
    """After running out of memory, this is how much of the refused allocation did not fit."""


@attrs.define(kw_only=True)
class Incarnation(_Extensible):
    """An `Incarnation` is the report of one life of one consumer's process.

    Attributes:
        actor: The process's name, such as `consumer-0`.
        rank: Its rank.
        incarnation: Which life of that process it was.
        generation: The version of the code that it ran.
        pid: Its process ID.
        outcome: `running`, `completed`, `halted`, `failed`, `peer rank failed`, or `ended` through
            no fault of a rank.
        cause: What ended it.
        phase: What it was doing then.
        step: The step that it was in.
        detail: Its traceback or its stack, after a failure.
        runtime_s: How long it lived.
        steps: How many steps it trained.
        seconds: Its time by what it was spent on, such as `training` and `waiting`. After a
            SIGKILL it lacks up to the last 0.1 s or step.
        peak_host_bytes: Its peak resident memory, shared pages included.
        host_shortfall_bytes: After running out of host memory, how much did not fit.
        gpus: Its memory on each GPU that it used.
        recovery_s: If it followed a fault, the time from that to the end of its first new step.
        recovery_parts: That same time, by what it was spent on.
        samples_reused: How many samples it found still loaded after the fault.
        evaluations: How many evaluations it ran.
        steps_replayed: How many steps it trained again, since no snapshot covered them.
        losses_compared: How many replayed losses were checked against those before the restart.
        losses_differing: How many of those were not the same.
    """

    actor: str | None = None
    rank: int | None = None
    incarnation: int | None = None
    generation: int | None = None
    pid: int | None = None
    outcome: str | None = None
    cause: str | None = None
    phase: str | None = None
    step: int | None = None
    detail: str | None = None
    runtime_s: float | None = None
    steps: int | None = None
    seconds: dict[str, float] | None = None
    peak_host_bytes: int | None = None
    host_shortfall_bytes: int | None = None
    gpus: list[GpuCost] | None = None
    recovery_s: float | None = None
    recovery_parts: dict[str, float] | None = None
    samples_reused: int | None = None
    evaluations: int | None = None
    steps_replayed: int | None = None
    losses_compared: int | None = None
    losses_differing: int | None = None


@attrs.define(kw_only=True)
class Totals(_Extensible):
    """`Totals` sums a run's incarnations.

    The ranks run side by side, so the times, the evaluations, the reused samples and the replayed
    steps are rank 0's alone. Failures and compared losses are counted over all ranks.
    """

    training_s: float = 0.0
    evaluating_s: float = 0.0
    waiting_s: float = 0.0
    snapshotting_s: float = 0.0
    recovering_s: float = 0.0
    samples_reused: int = 0
    steps_replayed: int = 0
    evaluations: int = 0
    failures: int = 0
    losses_compared: int = 0
    losses_differing: int = 0

    def add(self, cost: Incarnation) -> None:
        """Counts one more incarnation."""
        self.failures += cost.outcome == "failed"
        self.losses_compared += cost.losses_compared or 0
        self.losses_differing += cost.losses_differing or 0
        if cost.rank:
            return
        seconds = cost.seconds or {}
        self.training_s += seconds.get("training", 0.0)
        self.evaluating_s += seconds.get("evaluation", 0.0)
        self.evaluations += cost.evaluations or 0
        self.waiting_s += seconds.get("waiting", 0.0)
        self.snapshotting_s += seconds.get("snapshot", 0.0)
        self.recovering_s += cost.recovery_s or 0.0
        self.samples_reused += cost.samples_reused or 0
        self.steps_replayed += cost.steps_replayed or 0


@attrs.define(kw_only=True)
class Report(_Extensible):
    """A `Report` says what a run's consumers have cost. `tenure report --json` prints one.

    Every field is optional. An unreadable line of `reports.jsonl` is dropped with a warning.

    Attributes:
        incarnations: An `Incarnation` for each life of a consumer. The report of a `Request` has
            only those that the request ended or left running.
        totals: The `Totals` of the whole run.
        extra: Any fields that this version of Tenure does not know.
    """

    incarnations: list[Incarnation] = attrs.Factory(list)
    totals: Totals = attrs.Factory(Totals)


def _structurer(kind: type) -> Callable[[Any, type], Any]:
    """Returns a cattrs hook that reads this class, and gathers unknown keys in `extra`."""
    known = attrs.fields_dict(kind).keys() - {"extra"}

    def structure(value: Any, _: type) -> Any:
        fields = {key: item for key, item in value.items() if key in known and item is not None}
        extra = {key: item for key, item in value.items() if key not in known}
        return _converter.structure_attrs_fromdict({**fields, "extra": extra}, kind)

    return structure


def _unstructure(value: _Extensible) -> dict[str, Any]:
    fields = _converter.unstructure_attrs_asdict(value)
    return {**fields.pop("extra"), **fields}


_converter = cattrs.Converter()
for _kind in (GpuCost, Incarnation, Totals, Report):
    _converter.register_structure_hook(_kind, _structurer(_kind))
    _converter.register_unstructure_hook(_kind, _unstructure)


def read_report(path: Path, warn: Callable[[str], None] = warnings.warn) -> Report:
    """Reads the incarnations that have ended. An unreadable line is dropped with a warning."""
    report = Report()
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
    except OSError as error:
        warn(f"cannot read {path}: {error.strerror}")
        return report
    for number, line in enumerate(lines, 1):
        try:
            cost = Incarnation.from_json(json.loads(line)) if line.strip() else None
        except Exception:
            warn(f"dropped the unreadable report on line {number} of {path}")
            continue
        if cost:
            report.incarnations.append(cost)
            report.totals.add(cost)
    return report
