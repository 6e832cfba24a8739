"""A rewind never loses the present state, and lost shards lead back to a checkpoint."""

import pytest
from run_model import World, generation, plan_for

from tenure.job.schedule import Position
from tenure.job.skips import Skips
from tenure.supervisor.policy import commands as c
from tenure.supervisor.policy.events import Segment, WentBack
from tenure.supervisor.policy.modes import MOVES, Mode, checked_move
from tenure.supervisor.policy.rewinding import Replay


def at_step_five():
    """A run with checkpoints of steps 2 and 4, and a snapshot of step 5."""
    world = World(plan_for(checkpoint_every=2))
    world.wait(0)
    for step in (2, 4, 5):
        world.run(until=lambda step=step: world.machine.step == step)
        world.rank_group.is_snapshot_wanted = True
        world.run(until=lambda step=step: world.durable.position.step == step and not world.pending)
    return world


def with_lost_shards():
    world = at_step_five()
    world.lose_host()
    world.run()
    world.lose_shards()
    return world


def test_a_rewind_saves_the_present_state_before_it_goes_back():
    world = at_step_five()
    request = world.rewind(3)
    world.run(until=lambda: world.ordered(c.GoBack))
    assert world.durable in world.on_disk and world.durable.position.step >= 5
    world.run(until=lambda: request in world.answers)
    assert world.answers[request]["replayed"] == 1


def test_a_rewind_is_refused_if_the_present_state_cannot_be_saved():
    world = at_step_five()
    world.is_disk_full = True
    request = world.rewind(3)
    world.run(until=lambda: request in world.answers)
    assert world.answers[request].reason == "the present state would be lost: no space left"
    assert not world.ordered(c.GoBack) and world.machine.mode is Mode.TRAINING


def test_a_rewind_to_an_imported_file_waits_for_the_runs_own_copy():
    world = at_step_five()
    world.imported = min(world.on_disk, key=lambda each: each.position.step)
    world.rewind(2)
    world.run(until=lambda: world.machine.step == 2)
    assert world.machine.mode is Mode.SAVING_FOR_REWIND and not world.ordered(c.EndRewind)
    world.run(until=lambda: world.ordered(c.EndRewind))
    assert world.machine.mode is Mode.TRAINING


def test_lost_shards_take_the_run_back_to_its_newest_checkpoint():
    world = with_lost_shards()
    world.return_host()
    world.run()
    (said,) = (each for each in world.ordered(c.Say) if each.event == "fell_back")
    assert said.message.endswith("falling back from step 5 to step 4 of checkpoint.pt")
    assert world.state is c.RunState.COMPLETED


def test_a_run_that_stops_with_lost_shards_does_not_hold_for_them():
    world = with_lost_shards()
    world.stop()
    world.run()
    assert world.machine.view().summary == "stopped at step 5, but that could not be saved"


def test_a_move_that_is_not_in_the_table_is_refused():
    assert MOVES.keys() == set(Mode)
    with pytest.raises(RuntimeError, match="from TRAINING to GOING_BACK"):
        checked_move(Mode.TRAINING, Mode.GOING_BACK)


def test_a_replay_that_falls_back_repeats_earlier_steps_under_their_own_code():
    old, new = (generation(name, 1, plan_for()) for name in ("old", "new"))
    segments = Segment(old, Position(4)), Segment(new, Position(8))
    replay = Replay(step=8, went=WentBack(Position(2), segments, Skips()), request=0)
    assert replay.segment_from(Position(6)).generation is new
    assert replay.segment_from(Position(2)).generation is old
