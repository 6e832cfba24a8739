"""The restart policy, and the loop that follows it."""

import asyncio

import pytest

from tenure.actors.runtime.keep_alive import Died, Excused, Succeeded, keep_alive
from tenure.actors.runtime.restart import RestartPolicy, Siblings, backoff_s


def doubling(failures):
    return backoff_s(failures, 0.5)


def play(outcomes, policy):
    """Returns the result of incarnations with these outcomes, and the pauses between them."""
    remaining, pauses_s = iter(outcomes), []

    async def run_incarnation():
        return next(remaining)

    async def sleep(seconds):
        pauses_s.append(seconds)

    return asyncio.run(keep_alive(run_incarnation, policy, sleep)), pauses_s


def test_the_pause_doubles_and_old_failures_are_forgotten():
    policy = RestartPolicy(pause_s=doubling, max_restarts=3, within_s=10.0)
    assert [policy.on_failure(at_s) for at_s in (1, 2, 3)] == [0, 0.5, 1]
    assert [policy.on_failure(at_s) for at_s in (100, 101, 101, 101)] == [0, 0.5, 1, None]


def test_a_policy_without_a_budget_never_gives_up():
    policy = RestartPolicy(pause_s=doubling)
    assert [policy.on_failure(0.0) for _ in range(1000)][-1] == 5.0


def test_an_excused_end_renews_the_budget():
    died = Died(OSError())
    outcomes = [died, died, Excused(), died, died, Succeeded("done")]
    policy = RestartPolicy(pause_s=doubling, max_restarts=2)
    assert play(outcomes, policy) == ("done", [0, 0.5, 0, 0, 0.5])


def test_giving_up_raises_the_last_error():
    with pytest.raises(OSError, match="second"):
        play([Died(OSError("first")), Died(OSError("second"))], RestartPolicy(max_restarts=1))


@pytest.mark.parametrize(
    ("strategy", "stopped", "started"),
    [("one_for_one", "", "b"), ("rest_for_one", "dc", "bcd"), ("one_for_all", "dca", "abcd")],
)
def test_siblings_stop_in_reverse_and_start_in_order(strategy, stopped, started):
    siblings = Siblings("abcd", strategy)
    for name in siblings.to_start():
        siblings.on_spawn(name, 1)
    assert siblings.on_death("b") == list(stopped)
    assert siblings.to_start() == list(started)
    assert not any(siblings.is_current(name, 1) for name in started)


def test_a_replaced_incarnation_is_not_current():
    siblings = Siblings("a", "one_for_one")
    siblings.on_spawn("a", 2)
    assert siblings.is_current("a", 2) and not siblings.is_current("a", 1)
