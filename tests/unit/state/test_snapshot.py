"""A state is refused for what it is, and not for an error that came by while it was pickled."""

import pytest

from tenure.job.errors import JobError
from tenure.state.snapshot import Pickled, SnapshotState


class Failing:
    def __init__(self, times):
        self.times = times

    def __reduce__(self):
        self.times -= 1
        if self.times >= 0:
            raise MemoryError("the cause")
        return int, ()


@pytest.mark.parametrize(("times", "raised"), [(1, MemoryError), (2, JobError)])
def test_only_a_state_that_fails_twice_is_refused(times, raised):
    with pytest.raises(raised, match="the cause"):
        Pickled(SnapshotState({"state": Failing(times)}))
