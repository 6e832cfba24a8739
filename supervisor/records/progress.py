"""This module turns a run's commits and announcements into its metrics, its speed and
its events.
"""

import math
import time
from collections import deque
from typing import Any

from tenure.actors.coordinator.protocol import Agreed, means
from tenure.job.schedule import Schedule
from tenure.job.summary import JobSummary
from tenure.supervisor.plan import Plan
from tenure.supervisor.policy.commands import Log, Print, Say
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.records.console import number
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.journal import Journal
from tenure.supervisor.records.metrics import PHASES, Metrics
from tenure.supervisor.records.throughput import Throughput

_MARKS = {"recovered": "restart", "replaced": "replacement", "rewound": "rewind", "skipped": "skip"}
_REPLAY_TOLERANCE = 1e-6


class ProgressRecord:
    """A `ProgressRecord` keeps what one host shows of the run's progress. It decides nothing.

    It feeds the `Metrics` and the `Throughput`, notes the `marks` that the dashboard draws on its
    curves, and times the steps for `--time-limit`.
    """

    def __init__(self, folder: RunFolder, journal: Journal) -> None:
        self.metrics = Metrics(lambda: folder.metrics)
        self.throughput = Throughput()
        self.marks: deque[dict[str, Any]] = deque(maxlen=64)
        self.longest_step_s = self.latest_step_s = self._boundary_s = 0.0
        self._is_first_step = True
        self.unit = "samples"
        """What the speed is counted in. Tenure does not know a script's samples."""
        self.expected_steps: int | None = None
        """The step at which a script has said that it is likely to end."""
        self.is_checking = False
        """Whether a rewind's replay is under way, and its losses have matched the record so far."""
        self._journal = journal
        self._on_trial: list[tuple[int, str, dict[str, float]]] | None = None
        """The rows that are held back while new code is on trial. Otherwise this is None."""

    def begin(self, plan: Plan, job: str, declared: JobSummary) -> None:
        """Writes the `started` event, with the run's plan, and then the plan's warnings."""
        facts, epoch_steps = plan.facts(), plan.schedule.epoch_steps
        steps = declared.steps or (declared.epochs or 0) * (epoch_steps or 0)
        is_unknown = declared.epochs and (plan.schedule.epoch_length_unknown or plan.lengths.is_cut)
        self.unit = "steps" if plan.summary.is_script else "samples"
        self.throughput.step_samples = 1 if plan.summary.is_script else plan.summary.ids_per_step
        facts.update(
            job=job,
            lanes=plan.lanes or None,
            declared_steps=None if is_unknown or plan.summary.is_script else steps,
            epoch_steps=epoch_steps,
        )
        self._journal.say("started", plan.describe(), **facts)
        for warning in plan.warnings():
            self._journal.warn_once(warning)

    def carry_out(self, command: Say | Print | Log) -> None:
        """Carries out one of the policy's commands that only writes or prints something."""
        match command:
            case Say(event, message, style, fields):
                self._journal.say(event, message, style, **fields)
                if event in _MARKS:
                    self.marks.append({"step": fields.get("step"), "kind": _MARKS[event]})
            case Print(text, style, details, repeats):
                show = self._journal.show if repeats else self._journal.show_once
                for detail in dict.fromkeys(details):
                    show(detail)
                if text:
                    masked = self._journal.masker.mask(text)
                    self._journal.console.say(masked, style, error=style == "red")
            case Log(step, phase, sums):
                self._log(step, phase, means(sums))

    def on_entered(self) -> None:
        """Notes that new consumers have finished their set-up, and entered the loop."""
        self._boundary_s, self._is_first_step = time.monotonic(), True
        self.throughput.on_start(self._boundary_s)

    def on_agreed(self, agreed: Agreed) -> None:
        """Notes that all ranks have finished a step or an evaluation, and logs its numbers."""
        before_s, self._boundary_s = self._boundary_s, time.monotonic()
        # The times say how long a stop may have to wait. An evaluation does not count, since the
        # ranks can leave it between any two groups.
        if not agreed.evaluation:
            took_s = self._boundary_s - (before_s or self._boundary_s)
            self.longest_step_s = max(self.longest_step_s, took_s)
            if not self._is_first_step:  # The first step may have compiled the model.
                self.latest_step_s = took_s
            self._is_first_step = False
            self.throughput.on_commit(time.monotonic(), agreed.samples, agreed.arrivals)
        phase = "evaluation" if agreed.evaluation else "train"
        if self.is_checking:
            self._compare(agreed.position.step, phase, agreed.logged)
        self._log(agreed.position.step, phase, agreed.logged)

    def go_back(self, step: int, metrics: Metrics) -> None:
        """Takes the metrics of a rewind to this step, and drops the marks that came after it."""
        self.metrics = metrics
        self.marks = deque((each for each in self.marks if each["step"] <= step), self.marks.maxlen)

    def on_concluded(self, failure: Failure | None) -> None:
        """Records the failure that ended an attempt, if one did."""
        if failure:
            self._journal.record("failure", str(failure), **failure.to_json())

    def begin_trial(self) -> None:
        """Holds back what is logged from now on, since it counts only if the new code
        is adopted.
        """
        self._on_trial = self._on_trial or []

    def end_trial(self, is_adopted: bool) -> None:
        """Logs the rows that were held back if the code was adopted, and drops them if not."""
        rows, self._on_trial = self._on_trial, None
        if rows and is_adopted:
            for step, phase, logged in rows:
                self.metrics.add(step, phase, logged)

    def total_steps(self, schedule: Schedule, step: int) -> int | None:
        """Returns the step at which the run will end, or is likely to, if that can be said."""
        totals = schedule.total_steps, self.expected_steps and max(self.expected_steps, step)
        return min((total for total in totals if total is not None), default=None)

    def show(self, schedule: Schedule, step: int, note: str = "") -> None:
        """Updates the console's progress bar."""
        speed = self.throughput.steps_per_s(time.monotonic())
        total = self.total_steps(schedule, step)
        left_s = (total - step) / speed if speed and total is not None else None
        rate = f"{number(speed * self.throughput.step_samples)} {self.unit}/s" if speed else ""
        self._journal.console.progress(step, total, rate, left_s, self.metrics.latest, note)

    def _compare(self, step: int, phase: str, logged: dict[str, float]) -> None:
        """Warns, once, if a replayed step logs another loss than it did the first time.

        Only names with "loss" in them are compared. Other numbers may be times, which always
        differ.
        """
        for name, was in self.metrics.logged_at((step, PHASES.index(phase))).items():
            now = logged.get(name, was)
            is_comparable = "loss" in name.lower() and was is not None and now is not None
            if is_comparable and not math.isclose(was or 0, now or 0, rel_tol=_REPLAY_TOLERANCE):
                self.is_checking = False
                return self._journal.warn(
                    f"the replay is not exact: {name} was {was:.9g} in step {step}, and is "
                    f"{now:.9g} now. The data, a package or something outside the saved state has "
                    "changed, or the training is not deterministic, as is usual on a GPU"
                )

    def _log(self, step: int, phase: str, logged: dict[str, float]) -> None:
        if self._on_trial is None:
            self.metrics.add(step, phase, logged)
        else:
            self._on_trial.append((step, phase, logged))
