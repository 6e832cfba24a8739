"""Cost reports: one per consumer incarnation, and the run's totals.

Every field is optional, and fields that this version does not know are kept in `extra`.
"""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import attrs
import cattrs


@attrs.define(kw_only=True)
class _Open:
    extra: dict[str, Any] = attrs.Factory(dict)

    @classmethod
    def from_json(cls, value: Any) -> Self:
        return _converter.structure(value, cls)

    def to_json(self) -> dict[str, Any]:
        value: dict[str, Any] = _converter.unstructure(self)
        return value


@attrs.define(kw_only=True)
class GpuCost(_Open):
    uuid: str | None = None
    peak_bytes: int | None = None
    peak_percent: float | None = None
    shortfall_bytes: int | None = None
    """Only after running out of memory: the part of the refused allocation that did not fit."""


@attrs.define(kw_only=True)
class Incarnation(_Open):
    actor: str | None = None
    rank: int | None = None
    incarnation: int | None = None
    generation: int | None = None
    pid: int | None = None
    outcome: str | None = None
    """`running`, `completed`, `halted`, `failed`, `peer rank failed`, or `ended` (no fault)."""
    cause: str | None = None
    phase: str | None = None
    step: int | None = None
    detail: str | None = None
    """Its traceback or its stack."""
    runtime_s: float | None = None
    steps: int | None = None
    seconds: dict[str, float] | None = None
    peak_host_bytes: int | None = None
    host_shortfall_bytes: int | None = None
    gpus: list[GpuCost] | None = None
    recovery_s: float | None = None
    """From the fault to the end of the first new step."""
    recovery_parts: dict[str, float] | None = None
    samples_reused: int | None = None
    steps_replayed: int | None = None
    losses_compared: int | None = None
    """Replayed microbatches whose loss was checked against the one before the restart."""
    losses_differing: int | None = None


@attrs.define(kw_only=True)
class Totals(_Open):
    training_s: float = 0.0
    evaluating_s: float = 0.0
    waiting_s: float = 0.0
    snapshotting_s: float = 0.0
    recovering_s: float = 0.0
    samples_reused: int = 0
    steps_replayed: int = 0
    failures: int = 0
    losses_compared: int = 0
    losses_differing: int = 0

    def add(self, cost: Incarnation) -> None:
        self.failures += cost.outcome == "failed"
        self.losses_compared += cost.losses_compared or 0
        self.losses_differing += cost.losses_differing or 0
        if cost.rank:
            return  # The ranks run side by side, so rank 0's time is the run's.
        seconds = cost.seconds or {}
        self.training_s += seconds.get("training", 0.0)
        self.evaluating_s += seconds.get("evaluation", 0.0)
        self.waiting_s += seconds.get("waiting", 0.0)
        self.snapshotting_s += seconds.get("snapshot", 0.0)
        self.recovering_s += cost.recovery_s or 0.0
        self.samples_reused += cost.samples_reused or 0
        self.steps_replayed += cost.steps_replayed or 0


@attrs.define(kw_only=True)
class Report(_Open):
    incarnations: list[Incarnation] = attrs.Factory(list)
    totals: Totals = attrs.Factory(Totals)


def _structurer(kind: type) -> Callable[[Any, type], Any]:
    known = attrs.fields_dict(kind).keys() - {"extra"}

    def structure(value: Any, _: type) -> Any:
        fields = {key: item for key, item in value.items() if key in known and item is not None}
        extra = {key: item for key, item in value.items() if key not in known}
        return _converter.structure_attrs_fromdict({**fields, "extra": extra}, kind)

    return structure


def _unstructure(value: _Open) -> dict[str, Any]:
    fields = _converter.unstructure_attrs_asdict(value)
    return {**fields.pop("extra"), **fields}


_converter = cattrs.Converter()
for _kind in (GpuCost, Incarnation, Totals, Report):
    _converter.register_structure_hook(_kind, _structurer(_kind))
    _converter.register_unstructure_hook(_kind, _unstructure)


def read_report(path: Path, warn: Callable[[str], None] = warnings.warn) -> Report:
    """The incarnations that have ended. An unreadable one is dropped with a warning."""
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
