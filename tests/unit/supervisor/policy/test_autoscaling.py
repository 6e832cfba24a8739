import pytest

from tenure.supervisor.policy.autoscaling import MOST_WORKERS, Autoscaler, Period


def history(rate_of, cores=0.01, idle=8.0, affordable=1000, periods=60, loop_rate=100):
    """The workers after each period, if `rate_of(workers)` steps a second can be loaded."""
    autoscaling, counts = Autoscaler(), [2]
    for _ in range(periods):
        rate = min(rate_of(counts[-1]), loop_rate)
        period = Period(counts[-1], rate, 1 - rate / loop_rate, cores, idle, affordable)
        counts.append(autoscaling.decide(period))
    return counts


def test_slow_storage_gets_workers_until_the_loop_hardly_waits():
    counts = history(lambda workers: 2 * workers)
    assert counts == sorted(counts) and 42 <= counts[4] == counts[-1] <= 55


@pytest.mark.parametrize("lack", [{"idle": 0.0, "cores": 1.0}, {"affordable": 0}, {"loop_rate": 2}])
def test_none_is_added_without_spare_cpu_or_memory_or_without_need(lack):
    assert set(history(lambda workers: workers, **lack)) == {2}


def test_workers_that_do_not_help_are_parked_and_tried_ever_more_rarely():
    counts = history(lambda workers: 10, periods=200)
    tries = [at for at, count in enumerate(counts) if count > 2]
    assert counts[-1] == 2 and 1 < len(tries) <= 5


def test_there_is_a_most():
    assert max(history(lambda workers: workers / 10)) == MOST_WORKERS
