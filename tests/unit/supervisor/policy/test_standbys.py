"""Standbys make restarts quick, and whatever happens to them costs only speed."""

import attrs
import pytest
from run_model import World, plan_for

from tenure.actors.consumer.protocol import StandbyDepth
from tenure.job.errors import FailureKind, Refusal
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.policy import commands as c
from tenure.supervisor.policy import events as e
from tenure.supervisor.policy.standbys import MOST_DEATHS


def with_standbys(plan=None):
    """A run whose first standbys are ready."""
    world = World(plan or plan_for(standby="warm", retries=0))
    world.wait(0)
    world.run(until=lambda: world.ready_keys)
    return world


def next_attempt(world):
    number = world.attempt.number
    world.run(until=lambda: world.attempt and world.attempt.number > number)
    return world.attempt


def depths(world):
    return [order.depth for order in world.ordered(c.WarmStandbys)]


def test_they_start_after_the_first_step_and_take_over_after_a_failure():
    world = with_standbys(plan_for(standby="warm"))
    assert world.machine.step == 1 and depths(world) == [StandbyDepth.REHEARSAL]
    key = world.standbys.key
    world.rank_group.fail(0, FailureKind.DEATH)
    assert next_attempt(world).standbys == key


def test_by_default_only_a_run_on_gpus_has_any_at_first():
    on_cpus = World(plan_for())
    on_cpus.wait(0)
    on_cpus.run()
    assert depths(on_cpus) == []
    assert depths(with_standbys(attrs.evolve(plan_for(), cuda=True))) == [StandbyDepth.GROUP]


def after_a_while(plan):
    world = World(plan)
    world.wait(0)
    world.run(until=lambda: world.machine.step)
    world.wait(LIMITS.warm_after_s)
    return world


def test_by_default_a_long_run_gets_confined_warm_ones_whose_loss_draws_no_warning():
    world = after_a_while(attrs.evolve(plan_for(), cuda=True))
    world.lose_standbys(e.StandbyLoss.RAISED)
    world.lose_standbys(e.StandbyLoss.NO_MEMORY)
    assert [(each.depth, each.is_confined) for each in world.ordered(c.WarmStandbys)] == [
        (StandbyDepth.GROUP, False),
        (StandbyDepth.REHEARSAL, True),
        (StandbyDepth.SET_UP, True),
        (StandbyDepth.GROUP, False),
    ]
    assert not world.ordered(c.Warn)


def test_a_script_never_gets_a_warm_one_unasked_and_no_replacement_waits_for_one():
    plan = plan_for()
    script = attrs.evolve(plan, summary=attrs.evolve(plan.summary, is_script=True))
    assert depths(after_a_while(script)) == depths(after_a_while(plan_for(standby="none"))) == []
    world = after_a_while(plan)
    world.replace()
    world.run()
    assert [order.is_awaited for order in world.ordered(c.WarmStandbys)] == [False, False]


def test_those_that_the_consumers_compiling_has_outdated_are_always_replaced():
    world = with_standbys(plan_for(standby="warm"))
    for _ in range(MOST_DEATHS + 1):
        world.lose_standbys(e.StandbyLoss.OUTDATED)
    assert world.standbys.depth is StandbyDepth.REHEARSAL and not world.ordered(c.Warn)


def test_they_are_ready_only_when_every_host_says_so():
    world = with_standbys(attrs.evolve(plan_for(standby="warm"), nodes=2))
    assert not world.ordered(c.Note)
    (note,) = world.tell(e.StandbysReady(world.standbys.key))
    assert note.event == "standby" and note.fields["rehearsed"]


def test_those_that_die_are_replaced_a_few_times_in_each_attempt():
    world = with_standbys(plan_for(standby="warm"))
    for _ in range(MOST_DEATHS):
        world.lose_standbys(e.StandbyLoss.DIED)
    assert world.standbys is None and len(depths(world)) == MOST_DEATHS
    world.rank_group.fail(0, FailureKind.DEATH)
    assert not next_attempt(world).standbys
    world.run(until=lambda: world.standbys)
    assert len(depths(world)) == MOST_DEATHS + 1


def test_code_that_raises_in_one_is_taken_less_far_from_then_on():
    world = with_standbys(plan_for(standby="warm"))
    world.lose_standbys(e.StandbyLoss.RAISED)
    assert "the next will not rehearse" in world.ordered(c.Warn)[0].message
    world.rank_group.fail(0, FailureKind.DEATH)
    next_attempt(world)
    world.run()
    assert depths(world) == [StandbyDepth.REHEARSAL, StandbyDepth.SET_UP, StandbyDepth.SET_UP]


def test_running_out_of_memory_beside_them_ends_them_and_changes_nothing_else():
    world = with_standbys()
    world.rank_group.fail(0, FailureKind.MEMORY)
    assert next_attempt(world).microbatch == 8
    world.run()
    assert world.state is c.RunState.COMPLETED and len(depths(world)) == 1
    assert world.ordered(c.RecordOutcome)[0].failure.kind is FailureKind.MEMORY


@pytest.mark.parametrize("standby", [None, "warm"])
def test_a_lack_of_memory_draws_a_warning_only_for_those_that_were_asked_for(standby):
    plan = attrs.evolve(plan_for(standby=standby), cuda=True)
    world = with_standbys(plan)
    world.rank_group.fail(0, FailureKind.MEMORY)
    next_attempt(world)
    told = world.ordered(c.Warn if standby else c.Note)
    assert "there is no memory for a" in told[-1].message
    assert len(world.ordered(c.Warn)) == bool(standby)


def test_one_that_dies_as_it_takes_over_uses_up_no_retry():
    world = with_standbys(plan_for(standby="warm", retries=1))
    world.rank_group.fail(0, FailureKind.DEATH)
    assert next_attempt(world).standbys
    world.run(until=lambda: world.rank_group)
    world.rank_group.fail(1, FailureKind.DEATH)
    assert not next_attempt(world).standbys
    world.run()
    assert world.state is c.RunState.COMPLETED


def test_the_old_code_trains_on_while_a_replacement_warms_up():
    world = with_standbys()
    request = world.replace()
    world.run(until=lambda: world.standbys.generation != "first")
    warming = world.pending.pop()
    world.run(until=lambda: world.machine.step == 5)
    assert not world.ordered(c.AskHalt)
    world.pending.append(warming)
    assert next_attempt(world).standbys == warming.key
    world.run(until=lambda: request in world.answers)
    assert world.answers[request]["generation"] == 2
    world.run(until=lambda: world.standbys)
    assert [order.is_awaited for order in world.ordered(c.WarmStandbys)] == [False, True, False]


def test_none_start_for_code_that_is_imported_just_after_a_host_was_lost():
    world = with_standbys()
    request = world.replace()
    world.lose_host()
    world.run()
    assert len(depths(world)) == 1
    assert "a host was lost" in world.answers[request].reason


def test_code_that_needs_the_gpu_is_imported_again_once_consumers_and_standbys_have_gone():
    world = with_standbys()
    request = world.replace()
    world.pending.remove(world.ordered(c.ImportReplacement)[0])
    world.tell(e.ImportFailed(request, Refusal("it uses the GPU", needs_gpu=True)))
    world.run(until=lambda: request in world.answers)  # The world checks that the GPUs are free.
    assert [order.is_alone for order in world.ordered(c.ImportReplacement)] == [False, True]
    assert world.answers[request]["generation"] == 2
