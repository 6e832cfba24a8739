"""A run that gives up says what its user can do, in the words of that kind of run."""

import attrs
import pytest
from run_model import World, plan_for

from tenure.actors.phases import Phase
from tenure.job import wording
from tenure.job.errors import FailureKind
from tenure.supervisor.policy import commands as c
from tenure.supervisor.policy.advice import advice_on
from tenure.supervisor.policy.delay import Delay
from tenure.supervisor.policy.failure import Failure

IN_A_STEP = Failure("consumer-0", "planted", rank=0, phase=Phase.FORWARD, step=3, in_step=True)


def plan_of(*, is_script):
    wording.use(is_script=is_script)
    plan = attrs.evolve(plan_for(), microbatch=None)
    return attrs.evolve(plan, summary=attrs.evolve(plan.summary, is_script=is_script))


@pytest.mark.parametrize(
    ("changes", "for_a_job", "for_a_script"),
    [
        ({"kind": FailureKind.HANG}, "Policy(step_timeout=", "--policy step_timeout="),
        ({"kind": FailureKind.HANG, "phase": Phase.SETUP}, "run.parallel", "torch.distributed"),
        ({"kind": FailureKind.MEMORY}, "--microbatch", "smaller batch"),
        ({"kind": FailureKind.DEATH}, "dmesg", "dmesg"),
        ({"kind": FailureKind.ERROR}, "--hold", "--hold"),
    ],
)
def test_the_advice_fits_the_failure_and_the_kind_of_run(changes, for_a_job, for_a_script):
    failure = attrs.evolve(IN_A_STEP, **changes)
    assert for_a_job in advice_on(failure, plan_of(is_script=False), could_hold=True)
    assert for_a_script in advice_on(failure, plan_of(is_script=True), could_hold=True)


def test_only_a_bad_sample_among_the_datas_failures_is_told_of_substitutes():
    plan, failure = plan_of(is_script=False), Failure("loader", "planted", kind=FailureKind.DATA)
    assert advice_on(failure, plan, could_hold=True) == ""
    bad_sample = attrs.evolve(failure, is_bad_sample=True)
    assert "on_bad_sample='substitute'" in advice_on(bad_sample, plan, could_hold=True)


def test_only_a_recovery_that_has_cost_some_seconds_says_how_to_shorten_it():
    wording.use(is_script=True)
    assert Delay(0.0, 0.5).describe() == "0.50 s"
    assert Delay(0.0, 2.0).describe() == "2.00 s (detection 2.00)"
    assert "`--policy step_timeout=SECONDS`" in Delay(0.0, 60.0).describe()


def test_a_script_that_keeps_failing_hears_of_each_try_at_once_and_then_gets_advice():
    world = World(plan_of(is_script=True))
    world.wait(0)
    for tries in range(1, 5):
        world.run(until=lambda tries=tries: world.rank_group and world.rank_group.attempt == tries)
        world.rank_group.fail(0, FailureKind.ERROR)
        world.run(until=lambda tries=tries: len(world.ordered(c.RecordOutcome)) == tries)
        world.wait(1)
    *tries, advice = [each.text for each in world.ordered(c.Print) if each.text]
    assert [text.removeprefix("rank 0 failed in its set-up: planted") for text in tries] == [
        "; restarting the script (some output may repeat)",
        "; restarting the script (retry 2 of 3)",
        "; restarting the script (retry 3 of 3)",
        " (4 failures in a row)",
    ]
    assert "--hold" in advice
