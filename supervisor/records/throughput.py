"""This module measures how fast a run is going, and where rank 0's time goes."""

from collections import deque
from collections.abc import Sequence

from tenure.actors.coordinator.protocol import Arrival
from tenure.supervisor.records.slow_rank import SlowRankWatch

_WINDOW_S = 10.0
_HISTORY = 120
_AVERAGED_STEPS = 50
# These shares of a consumer's time do not overlap. Staging, collating and transfer lie within them.
_EXCLUSIVE = ("training", "evaluation", "waiting", "agreeing", "snapshot")


class Throughput:
    """`Throughput` keeps a sliding window of about ten seconds over the commits and rank 0's times.

    It reads no clock. Every method that needs the time is given it.
    """

    def __init__(self) -> None:
        self.history: deque[float] = deque(maxlen=_HISTORY)
        """The recent speeds in samples per second, taken once a second."""
        self.shares: dict[str, float] = {}
        """The fraction of rank 0's recent time that each activity took."""
        self.snapshot_gap = 0
        """The number of steps between the last two snapshots."""
        self.step_samples = 0.0
        """The average number of samples in a recent step."""
        self.slow_rank = SlowRankWatch()
        self._commits: deque[tuple[float, int]] = deque()
        """Each entry is a time, and the count of all commits up to then."""
        self._steps = 0
        self._spent: deque[tuple[float, dict[str, float]]] = deque()
        """Each entry is a time, and rank 0's total seconds by activity up to then."""
        self._sampled_s = 0.0
        self._moved_s = 0.0
        self._snapshot_step = 0

    def on_start(self, now_s: float) -> None:
        """Notes that new consumers have entered the loop. After a long gap the window
        starts anew.
        """
        self._spent.clear()
        self.slow_rank = SlowRankWatch()
        self._moved_s = now_s
        if not self._commits or now_s - self._commits[-1][0] > _WINDOW_S:
            self._commits = deque([(now_s, self._steps)])

    def on_commit(
        self, now_s: float, samples: int | None = None, arrivals: Sequence[Arrival] = ()
    ) -> None:
        """Counts a step. `samples` is given where steps differ in size."""
        self._steps += 1
        self.slow_rank.hear(now_s, arrivals)
        if samples is not None:
            self.step_samples += (samples - self.step_samples) / min(self._steps, _AVERAGED_STEPS)
        commits = self._commits
        if len(commits) > 2 and now_s - commits[-2][0] < 0.1:
            commits.pop()  # However fast the steps are, the window has few entries.
        commits.append((now_s, self._steps))
        while len(commits) > 2 and now_s - commits[1][0] > _WINDOW_S:
            commits.popleft()

    def on_snapshot(self, step: int) -> None:
        if step != self._snapshot_step:
            self.snapshot_gap, self._snapshot_step = step - self._snapshot_step, step

    def stalled_s(self, now_s: float) -> float:
        """Returns for how long no step has ended, or 0 unless that is unusually long."""
        quiet_s = now_s - self._commits[-1][0] if self._commits else 0.0
        return quiet_s if quiet_s > _WINDOW_S and not self.steps_per_s(now_s) else 0.0

    def still_s(self, now_s: float) -> float:
        """Returns for how long a stalled run's rank 0 has reported nothing at all, or else 0."""
        still_s = min(self.stalled_s(now_s), now_s - self._moved_s)
        return still_s if still_s > _WINDOW_S else 0.0

    def steps_per_s(self, now_s: float) -> float:
        """Returns the recent speed. It sinks while a step is overdue, and is 0 after
        a long wait.
        """
        if len(self._commits) < 2:
            return 0.0
        (first_s, first), (last_s, last) = self._commits[0], self._commits[-1]
        usual_s = (last_s - first_s) / (last - first)
        if now_s - last_s > max(_WINDOW_S, 5 * usual_s):
            return 0.0
        overdue_s = max(now_s - last_s - max(usual_s, 0.5), 0.0)
        return (last - first) / max(last_s - first_s + overdue_s, 1e-9)

    def sample(self, now_s: float, seconds: dict[str, float]) -> None:
        """Updates `history` and `shares`, at most once a second.

        `seconds` has rank 0's total time so far, by activity.
        """
        if now_s - self._sampled_s < 1:
            return
        self._sampled_s = now_s
        self.history.append(round(self.steps_per_s(now_s) * self.step_samples, 1))
        spent = self._spent
        if not spent or spent[-1][1] != seconds:
            spent.append((now_s, seconds))
            self._moved_s = now_s
        while len(spent) > 2 and now_s - spent[1][0] > _WINDOW_S:
            spent.popleft()
        before = spent[0][1] if len(spent) > 1 else {}
        recent = {name: value - before.get(name, 0.0) for name, value in seconds.items()}
        total = sum(recent.get(name, 0.0) for name in _EXCLUSIVE)
        self.shares = {name: round(value / total, 3) for name, value in recent.items() if total}
