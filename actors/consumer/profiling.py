"""`torch.profiler` around some steps of a live run. What goes wrong in it never fails a step."""

from collections.abc import Callable
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from tenure.actors.consumer.protocol import Profiled, StartProfile
from tenure.actors.runtime.errors import Fault

_ROWS = 15


class Profiling:
    def __init__(self, cuda: bool, report: Callable[[Profiled], None]) -> None:
        self.order: StartProfile | None = None
        self._cuda, self._report = cuda, report
        self._profile: profile | None = None
        self._first = 0

    def before(self, step: int) -> None:
        if self.order and not self._profile:
            activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._cuda]
            self._profile, self._first = profile(activities=activities, record_shapes=True), step
            try:
                self._profile.start()
            except RuntimeError as error:  # The job has a profiler of its own.
                self._end(Profiled(step, step, error=Fault.of(error).summary))

    def after(self, step: int, is_last: bool) -> None:
        order, recording = self.order, self._profile
        if not (order and recording and (is_last or step >= self._first + order.steps - 1)):
            return
        path = Path(order.folder, f"steps-{self._first}-{step}.json")
        try:
            recording.stop()
            path.parent.mkdir(exist_ok=True)
            recording.export_chrome_trace(str(path))
            key = "self_device_time_total" if self._cuda else "self_cpu_time_total"
            table = recording.key_averages().table(sort_by=key, row_limit=_ROWS)
        except Exception as error:
            return self._end(Profiled(self._first, step, error=Fault.of(error).summary))
        self._end(Profiled(self._first, step, str(path), table))

    def _end(self, result: Profiled) -> None:
        self.order = self._profile = None
        self._report(result)
