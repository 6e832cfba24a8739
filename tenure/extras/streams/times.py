"""This module checks a stream's times and finds their step.

Times may be NumPy dates (dtype kind "M"), cftime objects of any calendar (kind "O"), or numbers.
"""

import datetime
import itertools
from typing import Any

import numpy as np
import xarray

from tenure.job.errors import JobError

Timestep = datetime.timedelta | np.timedelta64 | float | None
"""A step of months or years is a `numpy.timedelta64` in months. None means that steps vary."""

_UNITS_US = {"day": 86_400e6, "hour": 3600e6, "minute": 60e6, "second": 1e6}
_ROUND_US = [n * 10**6 for n in (3600, 1800, 900, 600, 300, 60, 1)] + [1000]
# Times that have passed through text keep about six decimals of their unit.
_DECIMALS = 1e-6


def unrounded(times: xarray.Variable) -> Any:
    """Returns the times, with the rounding error removed from dates that were stored as floats.

    An hourly axis stored as "days since ..." decodes to dates that miss the hour slightly, and
    would seem to have no regular step. So this works out how large that error can be, and moves the
    dates to the coarsest grid (of hours, half hours and so on) that all of them lie within that
    error of.
    """
    values, encoding = times.values, times.encoding
    unit_us = _UNITS_US.get(str(encoding.get("units")).lower().partition(" ")[0].rstrip("s"))
    stored_as = np.dtype(encoding.get("dtype", int))
    if not (unit_us and stored_as.kind == "f" and values.dtype.kind in "MO" and len(values)):
        return values
    if times.isnull().any():
        return values
    stored = xarray.conventions.encode_cf_variable(times.to_base_variable()).values
    error_us = unit_us * max(float(np.spacing(stored_as.type(abs(stored).max()))), _DECIMALS)
    if values.dtype.kind == "M":
        exact = values.astype("datetime64[us]")
        count_us = exact.astype(np.int64)
    else:
        exact = values
        count_us = np.array([(d.minute * 60 + d.second) * 10**6 + d.microsecond for d in values])
    for round_us in (size for size in _ROUND_US if size > 2 * error_us):
        off_us = (count_us + round_us // 2) % round_us - round_us // 2
        if abs(off_us).max() <= error_us + 1:
            off = off_us.astype("timedelta64[us]")
            if values.dtype.kind == "O":
                off = off.astype(object)  # cftime's dates need Python's own timedelta.
            return (exact - off).astype(values.dtype)
    return values


class TimeAxis:
    """A `TimeAxis` is a stream's times, which it checks to be valid and strictly increasing.

    `values` is the array as xarray gave it, and `moments` has the same times as Python objects. If
    they are evenly spaced, `step` is their distance. Otherwise `first_gap` is the first index that
    is out of step.
    """

    def __init__(self, stream: str, values: Any) -> None:
        self.values = values
        exact = {"M": "datetime64[us]", "m": "timedelta64[us]"}.get(values.dtype.kind, values.dtype)
        self.moments: list[Any] = values.astype(exact).tolist()
        if values.dtype.kind in "US" or any(m is None or m != m for m in self.moments):
            raise JobError(f"the times of the stream {stream!r} must all be dates, or numbers")
        for at, (before, after) in enumerate(itertools.pairwise(self.moments), 1):
            if not before < after:
                flaw = "repeated" if before == after else "unsorted"
                raise JobError(
                    f"the times of the stream {stream!r} are {flaw}: index {at} is {after}, "
                    f"after {before}; give Stream a function that opens the data and mends that, "
                    "as with sortby and drop_duplicates"
                )
        self.step, self.first_gap = _step(self.moments)

    def label(self, at: int) -> object:
        """Returns a key for one time, which is equal for the same date in any two calendars."""
        moment = self.moments[at]
        return (*moment.timetuple()[:6], moment.microsecond) if _is_date(moment) else moment


def same_step(left: Timestep, right: Timestep) -> bool:
    """Compares two steps by their text, in which numbers are rounded to nine digits."""
    return describe_step(left) == describe_step(right)


def describe_step(step: Timestep) -> str:
    return "none" if step is None else f"{step:.9g}" if isinstance(step, int | float) else str(step)


def _is_date(moment: object) -> bool:
    return hasattr(moment, "timetuple")


def _step(moments: list[Any]) -> tuple[Timestep, int | None]:
    """Returns (step, None) for evenly spaced times, and else (None, the first index
    out of step).
    """
    pairs = list(itertools.pairwise(moments))
    if not pairs:
        return None, None
    gaps = [after - before for before, after in pairs]
    gap = _first_unlike([describe_step(each) for each in gaps])
    if not _is_date(moments[0]) or min(gaps) < datetime.timedelta(days=28):
        return (gaps[0], None) if gap is None else (None, gap)
    months = [12 * (b.year - a.year) + b.month - a.month for a, b in pairs]
    month_gap = _first_unlike(months)
    # Months differ in length, so monthly data has uneven gaps but an even count of months. A fixed
    # step of 30 days can also hit each month once, but its day of the month drifts.
    if month_gap is None and (gap is not None or _keeps_its_day(moments)):
        return np.timedelta64(months[0], "M"), None
    return (gaps[0], None) if gap is None else (None, max(gap, month_gap or 0))


def _keeps_its_day(moments: list[Any]) -> bool:
    """Whether the dates all fall on about the same day of their month, or all at its end."""
    days: list[int] = [moment.day for moment in moments]
    return max(days) - min(days) <= 1 or min(days) >= 28


def _first_unlike(gaps: list[Any]) -> int | None:
    """Returns the index of the first time whose gap to the one before differs from
    the first gap.
    """
    return next((at for at, gap in enumerate(gaps, 1) if gap != gaps[0]), None)
