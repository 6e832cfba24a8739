"""Every wait of a run's machine ends, or says why it has not."""

import math

import pytest
from run_model import HOST_WAIT_S, PID, World, plan_for

from tenure.actors.phases import LOADING, Clock
from tenure.job.declaration import Policy
from tenure.job.errors import FailureKind, Refusal
from tenure.job.schedule import Position
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.policy import commands as c
from tenure.supervisor.policy import events as e
from tenure.supervisor.policy.saving import Saving
from tenure.supervisor.policy.timeouts import Timeouts

hanging = pytest.mark.parametrize("hangs_in", ["import", "set-up"])


def training(plan=None):
    """A run that has committed step 2."""
    world = World(plan)
    world.wait(0)
    world.run(until=lambda: world.machine.step == 2)
    return world


def with_hanging_code(hangs_in):
    world = training()
    request = world.replace(hangs_in)
    if hangs_in == "set-up":
        world.run()
        assert world.running != "first"
    return world, request


def answer(world, request):
    world.run(until=lambda: request in world.answers)
    return world.answers[request]


def held_unsaved():
    world = training()
    world.is_disk_full = True
    world.run()
    assert world.state is c.RunState.HELD
    return world


@hanging
def test_hanging_code_is_abandoned_when_its_client_leaves(hangs_in):
    world, request = with_hanging_code(hangs_in)
    world.tell(e.ClientLeft(request, was_waiting=True))
    assert "its client has left" in answer(world, request).reason
    world.run()
    assert world.state is c.RunState.COMPLETED and world.kept == ["first"]


@hanging
def test_hanging_code_that_nobody_waited_for_is_abandoned_later(hangs_in):
    world, request = with_hanging_code(hangs_in)
    world.tell(e.ClientLeft(request, was_waiting=False))
    world.wait(LIMITS.unattended_s - 1)
    assert not world.ordered(c.KeepGeneration) and not world.rank_group.is_ended
    world.wait(1)
    assert "its client has left" in answer(world, request).reason


@hanging
def test_hanging_code_gives_way_to_a_newer_replacement(hangs_in):
    world, request = with_hanging_code(hangs_in)
    newer = world.replace()
    world.wait(LIMITS.contested_s)
    assert answer(world, newer)["generation"] == 2
    assert "a newer replacement has come" in answer(world, request).reason


def test_quick_replacements_that_arrive_together_all_take_over():
    world = training()
    requests = [world.replace() for _ in range(3)]
    assert [answer(world, request)["generation"] for request in requests] == [2, 3, 4]


@hanging
def test_hanging_code_does_not_hold_up_a_checkpoint(hangs_in):
    world, request = with_hanging_code(hangs_in)
    step = world.machine.step
    assert answer(world, world.ask(e.CheckpointAsked))["step"] == step
    assert world.unanswered == [request]


@hanging
def test_hanging_code_does_not_hold_up_a_pause(hangs_in):
    world, _ = with_hanging_code(hangs_in)
    pause = world.ask(e.PauseAsked)
    world.wait(LIMITS.contested_s)
    assert answer(world, pause)["step"] == world.durable.position.step >= 2
    assert world.state is c.RunState.PAUSED and world.running == "first"


def test_code_that_cannot_commit_without_workers_says_so_once():
    world, _ = with_hanging_code("set-up")
    world.wait(2)
    (told,) = world.tell(e.Ticked(idle_workers=True))
    assert "no worker is loading" in told.text
    assert world.tell(e.Ticked(idle_workers=True)) == []


def test_a_paused_run_waits_for_the_slowest_rank_to_restore_into_new_code():
    world = training()
    answer(world, world.ask(e.PauseAsked))
    request = world.replace("set-up")
    world.run()
    world.wait(30)
    world.rank_group.stuck.clear()
    assert answer(world, request)["generation"] == 2
    assert world.state is c.RunState.PAUSED


def test_a_rollback_between_two_tries_undoes_the_new_codes_evaluation():
    world = training(plan_for(evaluate_every=2))
    request = world.replace()
    world.run(until=lambda: world.rank_group.is_halting)
    world.run(until=lambda: world.running != "first" and world.current.position.evaluated)
    world.rank_group.fail(0, FailureKind.MEMORY)
    world.run(until=lambda: world.rank_group.is_ended and not any(world.rank_group.news.values()))
    world.tell(e.ClientLeft(request, was_waiting=False))
    world.now_s += LIMITS.unattended_s  # The attempt's end comes before the next tick.
    assert isinstance(answer(world, request), Refusal)
    assert world.machine.snapshot == Position(2)


def test_a_last_checkpoint_that_cannot_be_written_holds_for_the_stated_time():
    world = held_unsaved()
    advice = world.machine.view().failure
    assert f"{LIMITS.hold_s:g} s" in advice and "checkpoint --to" in advice
    world.wait(LIMITS.hold_s - 1)
    world.run()
    assert world.state is c.RunState.HELD
    world.wait(1)
    world.run()
    view = world.machine.view()
    assert view.summary == "completed at step 30, but that could not be saved" and view.unsaved


def test_making_room_ends_the_hold():
    world = held_unsaved()
    world.is_disk_full = False
    world.wait(5)
    world.run()
    assert world.machine.view().summary == "completed at step 30; saved step-30.pt"


def test_a_checkpoint_elsewhere_ends_the_hold():
    world = held_unsaved()
    assert answer(world, world.ask(e.CheckpointAsked, "other.pt"))["step"] == 30
    view = world.machine.view()
    assert view.state is c.RunState.COMPLETED and not view.unsaved
    assert "--from other.pt" in view.summary


def test_a_slow_copy_of_an_earlier_step_does_not_end_the_hold():
    world = training()
    request = world.ask(e.CheckpointAsked, "other.pt")
    world.run(until=lambda: world.ordered(c.Save))
    slow_copy = world.pending.pop()
    world.is_disk_full = True
    world.run()
    world.pending.append(slow_copy)
    assert answer(world, request)["step"] == 2
    assert world.state is c.RunState.HELD


def test_an_unreaped_rank_leads_to_a_checkpoint_and_then_a_failure_that_names_it():
    world = training()
    world.rank_group.is_snapshot_wanted = world.has_unreapable_rank = True
    world.run(until=lambda: world.durable.position.step == 2)
    world.rank_group.fail(1, FailureKind.DEATH)
    world.run()
    kinds = [type(command) for command in world.commands]
    assert kinds.index(c.Save) < kinds.index(c.RecordOutcome) and kinds.count(c.BeginAttempt) == 1
    view = world.machine.view()
    assert view.summary.startswith("failed at step 2; saved step-2.pt; start it again")
    assert f"PID {PID}" in view.failure


@pytest.mark.parametrize("step_timeout", [None, 1.0])
def test_ranks_that_never_meet_fail_the_run_without_a_retry(step_timeout):
    assert Timeouts(Policy(step_timeout=step_timeout)).limit_s(Clock.MEETING) < math.inf
    world = World()
    world.wait(0)
    world.run(until=lambda: world.rank_group)
    for rank in world.rank_group.ranks:
        world.rank_group.hang(rank)
    world.run()
    assert world.state is c.RunState.FAILED and len(world.ordered(c.BeginAttempt)) == 1
    assert "while the ranks were to meet" in world.machine.view().failure


def test_a_host_that_stays_away_fails_the_run_in_the_end():
    world = training()
    world.lose_host()
    world.run()
    assert world.machine.view().awaited == f"waiting for host 1: {HOST_WAIT_S:.0f} s left"
    world.wait(HOST_WAIT_S)
    world.run()
    assert world.state is c.RunState.FAILED and "did not come back" in world.machine.view().failure


@pytest.mark.parametrize("step_timeout", [None, 1.0])
def test_the_ranks_limits_grow_with_a_large_state_and_no_others_do(step_timeout):
    timeouts = Timeouts(Policy(step_timeout=step_timeout))

    def growth_s(state_bytes):
        timeouts.state_bytes = 0
        before = {clock: timeouts.limit_s(clock) for clock in Clock}
        timeouts.state_bytes = state_bytes
        return {clock: timeouts.limit_s(clock) - before[clock] for clock in Clock}

    assert not any(growth_s(10**7).values())
    grown = growth_s(100 * 10**9)
    assert grown[Clock.STEP] == grown[Clock.FIRST_STEP] == grown[Clock.GROUP] == 100
    assert grown[Clock.MEETING] == 2000 and not any(grown[clock] for clock in LOADING)
    timeouts.on_hang(Clock.STEP)  # This triples only the job's own part.
    assert timeouts.limit_s(Clock.STEP) == (step_timeout or 180) + 100


def test_new_code_that_nobody_waits_for_has_the_time_to_read_large_weights():
    world, request = with_hanging_code("set-up")
    world.tell(e.ClientLeft(request, was_waiting=False, state_bytes=14 * 10**9))
    world.wait(LIMITS.unattended_s + 270)
    assert not world.rank_group.is_ended
    world.wait(10)
    assert "its client has left" in answer(world, request).reason


@pytest.mark.parametrize(("write_s", "due_s"), [(10, 600), (400, 800), (2000, 2600)])
def test_slow_checkpoints_are_not_written_back_to_back(write_s, due_s):
    out = c.Outbox()
    saving = Saving(out, hold_s=0)
    saving.in_background()
    (order,) = out.take()
    out.now_s += write_s
    saving.handle(e.Saved(order.number, "step-1.pt", 1))
    assert saving.due_s == due_s
