"""A bounded summary of one logged number, in which a spike keeps its height and its step."""

from typing import NamedTuple


class Bucket(NamedTuple):
    first: int
    last: int
    low: float
    low_step: int
    high: float
    high_step: int
    mean: float
    count: int  # type: ignore[assignment]

    def joined(self, later: "Bucket") -> "Bucket":
        low, high = (
            later if later.low < self.low else self,
            later if later.high > self.high else self,
        )
        extremes = low.low, low.low_step, high.high, high.high_step
        count = self.count + later.count
        mean = self.mean * (self.count / count) + later.mean * (later.count / count)  # No overflow.
        return Bucket(self.first, later.last, *extremes, mean, count)


class Curve:
    """Equal stretches of a series. They double in length as it grows."""

    def __init__(self, most: int = 256) -> None:
        self.stretches: list[Bucket] = []
        self._most, self._width = most, 1

    def add(self, step: int, value: float) -> None:
        stretches, new = self.stretches, Bucket(step, step, value, step, value, step, value, 1)
        if stretches and stretches[-1].count < self._width:
            stretches[-1] = stretches[-1].joined(new)
            return
        if len(stretches) == self._most:
            stretches[:] = map(Bucket.joined, stretches[::2], stretches[1::2])
            self._width *= 2
        stretches.append(new)

    def points(self) -> list[tuple[float, float]]:
        """Each stretch's last step and mean."""
        return [(each.last, _rounded(each.mean)) for each in self.stretches]

    def extremes(self) -> list[tuple[int, float]]:
        """The steps at which a stretch has its least or its greatest value, with that value."""
        ends = (((s.low_step, s.low), (s.high_step, s.high)) for s in self.stretches)
        return [(step, _rounded(value)) for pair in ends for step, value in sorted(set(pair))]


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
