import contextlib

from hypothesis import given
from hypothesis import strategies as st

from tenure.job.schedule import Position
from tenure.supervisor.node.snapshots import Snapshot, Snapshots

MOVES = (
    "write",
    "adopt",
    "try",
    "confirm",
    "revert",
    "pin pending",
    "pin current",
    "unpin",
    "attempt",
)


@given(st.lists(st.sampled_from(MOVES), min_size=30, max_size=60))
def test_no_buffer_is_written_while_any_snapshot_that_is_needed_has_it(moves):
    snapshots, pins, contents = Snapshots(), [], {}
    for step, move in enumerate(moves):
        if move == "write":
            for spare in filter(None, map(snapshots.offer, (0, 1))):
                contents[spare.buffer] = step
                if shards := snapshots.collect(spare.buffer, Position(step), (0, 1)):
                    snapshots.pending = Snapshot(shards, Position(step), {}, 2, str(step))
        elif move in ("adopt", "try") and snapshots.pending:
            snapshots.adopt(snapshots.pending, is_durable=move == "adopt")
        elif move.startswith("pin"):
            pins.append((contextlib.ExitStack(), getattr(snapshots, move.split()[1])))
            pins[-1][0].enter_context(snapshots.pinned(pins[-1][1]))
        elif move == "unpin" and pins:
            pins.pop(0)[0].close()
        elif move in ("confirm", "revert", "attempt"):
            getattr(snapshots, move.replace("attempt", "begin_attempt"))()
        needed = snapshots.pending, snapshots.current, snapshots.durable, *(p[1] for p in pins)
        for snapshot in filter(None, needed):
            assert {contents[b.number] for b in snapshot.shards.values()} == {
                snapshot.position.step
            }
