"""Follows a rewind from its request to its answer.

The consumers leave, the present state is saved, and the hosts load the last checkpoint before the
step that was asked for. The steps from there on are then replayed in segments, each under the code
that its steps first had. The run's machine moves through the modes for this; this module remembers
the requests and the segments.

Invariants:
- Until `WentBack` nothing has changed, so a rewind that is refused costs only a restart.
- Each segment of the replay ends at a snapshot of exactly its last step, where the next one begins.
- The adopted code does not run, and cannot be replaced, until the replay has arrived.
"""

import attrs

from tenure.job.errors import Refusal
from tenure.job.schedule import Position
from tenure.job.skips import Skips, name_spans
from tenure.supervisor.policy.commands import Answer, GoBack, Inform, Outbox
from tenure.supervisor.policy.events import RewindAsked, Segment, WentBack


@attrs.define
class Replay:
    """What is left to do of a rewind whose checkpoint has been loaded."""

    step: int
    """The step at whose end the replay arrives."""
    went: WentBack
    request: int
    """The request that waits for the arrival, or 0 if none does."""

    def has_passed(self, position: Position) -> bool:
        """Whether the run once trained on from here, as it does when an early stop is extended."""
        return self.went.went_on or position.step < self.step

    def segment_from(self, position: Position) -> Segment | None:
        """Returns the first segment that is not done at this position, if there is any.

        One that was done may have to run again, if lost shards take the run back to a checkpoint.
        """
        for segment in self.went.segments:
            if not segment.generation.plan.schedule.has_reached(position, segment.until):
                return segment
        return None


class Rewinding:
    """Holds the rewind that has been asked for, and the replay that is under way.

    Both can exist at once, since a second rewind may cut the first one's replay short.
    """

    def __init__(self, out: Outbox, asked: RewindAsked | None) -> None:
        self.asked = asked
        """The rewind whose checkpoint has yet to be loaded."""
        self.replay: Replay | None = None
        self._out = out

    @property
    def target(self) -> int | None:
        """The step that has been asked for, until the replay has arrived there."""
        if self.asked:
            return self.asked.rewind.step
        return self.replay.step if self.replay else None

    def ask(self, event: RewindAsked, reached: int) -> None:
        reached = max(reached, self.replay.step if self.replay else 0)
        if self.asked:
            self._out.refuse(event.request, "another rewind has just begun")
        elif event.rewind.step > reached:
            self._out.refuse(event.request, f"the run has only reached step {reached}")
        else:
            self.asked = event
            self.inform("waiting for the present step to end")

    def inform(self, text: str) -> None:
        """Tells the client of the rewind that has been asked for how far it has got."""
        if self.asked and self.asked.request:
            self._out.append(Inform(self.asked.request, text))

    def go_back(self, skips: Skips) -> None:
        if self.asked:
            self._out.append(GoBack(self.asked.rewind, self.asked.rewind.applied_to(skips)))

    def refuse(self, refusal: Refusal) -> bool:
        """Drops the rewind that has been asked for. Returns whether it had a client to tell."""
        asked, self.asked = self.asked, None
        if asked is None or not asked.request:
            return False
        self._out.append(Answer(asked.request, refusal))
        return True

    def on_went_back(self, went: WentBack) -> Replay:
        """Turns the rewind that has been asked for into the replay."""
        if (asked := self.asked) is None:
            raise RuntimeError("the run has gone back, though no rewind was asked for")
        self.refuse_replay("a newer rewind has come")
        if went.segments:
            self.inform(f"replaying from step {_first_step(went)} to step {asked.rewind.step}")
        self.asked = None
        self.replay = Replay(asked.rewind.step, went, asked.request)
        return self.replay

    def arrive(self, replay: Replay, step: int) -> None:
        """Ends the replay, and tells the user and the client where the run now stands."""
        self.replay = None
        first, skips = _first_step(replay.went), replay.went.skips.after(step)
        message = f"back at the end of step {step}"
        if first < step:
            message += f", by replay from {first}"
        if skips:
            message += f"; {name_spans(skips)} will be skipped"
        if replay.went.aside:
            message += f"; the later checkpoints are in {replay.went.aside}"
        result = {"step": step, "replayed": step - first, "skips": list(map(list, skips))}
        self._out.say("rewound", message, "green", **result)
        if replay.request:
            self._out.append(Answer(replay.request, {"message": message, **result}))

    def refuse_replay(self, reason: str) -> None:
        """Answers the client of a replay that will not arrive soon. The replay itself remains."""
        if self.replay and self.replay.request:
            self._out.refuse(self.replay.request, reason)
            self.replay.request = 0

    def close(self) -> None:
        """Answers every client, because the run is ending."""
        self.refuse_replay("the run has ended in the replay, which its next start takes up")
        self.refuse(Refusal("the run has ended; give the command again"))


def _first_step(went: WentBack) -> int:
    return went.position.step if went.position else 0
