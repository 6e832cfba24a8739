"""This module runs `torch.profiler` around some steps of a live run, when the user asks for it.

Whatever goes wrong in the profiler is reported to the user, and never fails a step.
"""

from collections.abc import Callable
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from tenure.actors.consumer.protocol import Profiled, StartProfile
from tenure.actors.runtime.errors import Fault

_TABLE_ROWS = 15


class Profiling:
    """Carries out one `StartProfile` at a time, and answers each with a `Profiled`."""

    def __init__(self, cuda: bool, report: Callable[[Profiled], None]) -> None:
        self.order: StartProfile | None = None
        """The order that is waiting for the next step, or is being carried out."""
        self._cuda = cuda
        self._report = report
        self._profile: profile | None = None
        self._first_step = 0

    def before(self, step: int) -> None:
        """Starts to record with this step, if an order is waiting."""
        if self.order and not self._profile:
            activities = [ProfilerActivity.CPU]
            if self._cuda:
                activities.append(ProfilerActivity.CUDA)
            self._profile = profile(activities=activities, record_shapes=True)
            self._first_step = step
            try:
                self._profile.start()
            except RuntimeError as error:  # The job has a profiler of its own.
                self._end(Profiled(step, step, error=Fault.of(error).summary))

    def after(self, step: int, is_last: bool) -> None:
        """Writes the trace if enough steps are recorded, or if this one is the run's last."""
        order, recording = self.order, self._profile
        if not (order and recording):
            return
        if step < self._first_step + order.steps - 1 and not is_last:
            return
        path = Path(order.folder, f"steps-{self._first_step}-{step}.json")
        try:
            recording.stop()
            path.parent.mkdir(exist_ok=True)
            recording.export_chrome_trace(str(path))
            key = "self_device_time_total" if self._cuda else "self_cpu_time_total"
            table = recording.key_averages().table(sort_by=key, row_limit=_TABLE_ROWS)
        except Exception as error:
            return self._end(Profiled(self._first_step, step, error=Fault.of(error).summary))
        self._end(Profiled(self._first_step, step, str(path), table))

    def _end(self, result: Profiled) -> None:
        self.order = self._profile = None
        self._report(result)
