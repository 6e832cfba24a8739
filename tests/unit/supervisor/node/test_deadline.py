"""The value of `--time-limit`."""

import pytest

from tenure import JobError
from tenure.supervisor.node.deadline import parse_duration


def test_times_are_read_as_people_and_slurm_write_them():
    texts = {"90s": 90, "1h30m": 5400, "0.5d": 43200, "5:00": 300, "1-02:03:04": 93784}
    assert {text: parse_duration(text) for text in texts} == texts
    for text in ("4", "", "4 hours", "0s", "-1h"):
        with pytest.raises(JobError, match="such as 90s"):
            parse_duration(text)
