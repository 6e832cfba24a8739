"""A rewind: the consumers leave, the run goes back to a checkpoint, and replays from there.

Invariants:
- Until `WentBack` nothing has changed, so a rewind that is refused costs only a restart.
- Each segment of the replay ends at a snapshot of exactly its last step, where the next one begins.
- The adopted code does not run, and cannot be replaced, until the replay has arrived.
"""

from collections import deque

from tenure.job.errors import Refusal
from tenure.job.schedule import Position
from tenure.job.skips import Skips, name_spans
from tenure.supervisor.policy.commands import Answer, GoBack, Inform, Outbox
from tenure.supervisor.policy.events import RewindAsked, Segment, WentBack


class Rewinding:
    def __init__(self, out: Outbox) -> None:
        self.waiting: RewindAsked | None = None
        """Until the consumers have left."""
        self.ordered: RewindAsked | None = None
        self.replaying: RewindAsked | None = None
        self._out = out
        self._segments: deque[Segment] = deque()
        self._request: int | None = None
        self._went: WentBack | None = None

    @property
    def is_active(self) -> bool:
        return bool(self.waiting or self.ordered or self.replaying)

    @property
    def target(self) -> int | None:
        """The step that has been asked for, until the replay has arrived there."""
        asked = self.waiting or self.ordered or self.replaying
        return asked.rewind.step if asked else None

    def has_passed(self, position: Position) -> bool:
        """Whether the run once trained on from here, as it does when an early stop is extended."""
        went_on = self._went is not None and self._went.went_on
        return went_on or position.step < (self.replaying.rewind.step if self.replaying else 0)

    def ask(self, asked: RewindAsked, reached: int) -> None:
        reached = max(reached, self.replaying.rewind.step if self.replaying else 0)
        if self.waiting or self.ordered:
            self._out.refuse(asked.request, "another rewind has just begun")
        elif asked.request and asked.rewind.step > reached:
            self._out.refuse(asked.request, f"the run has only reached step {reached}")
        else:
            self.waiting = asked
            self._inform(asked, "waiting for a boundary between steps")

    def order(self, skips: Skips) -> None:
        if asked := self.waiting:
            self.waiting, self.ordered = None, asked
            self._inform(asked, "saving the present state, and loading the earlier one")
            self._out.append(GoBack(asked.rewind, asked.rewind.applied_to(skips)))

    def on_refused(self, refusal: Refusal) -> bool:
        """Returns whether a client has been told."""
        asked, self.ordered = self.ordered, None
        if asked and asked.request:
            self._out.append(Answer(asked.request, refusal))
        return bool(asked and asked.request)

    def on_went_back(self, went: WentBack) -> None:
        self.fail("a newer rewind has come")
        asked = self.replaying = self.ordered
        self.ordered, self._went, self._segments = None, went, deque(went.segments)
        self._request = asked.request if asked else None
        if asked and went.segments:
            first = went.position.step if went.position else 0
            self._inform(asked, f"replaying from step {first} to step {asked.rewind.step}")

    def segment_from(self, position: Position) -> Segment | None:
        """None if the replay has arrived."""
        segments = self._segments
        while segments and segments[0].version.plan.schedule.has_reached(
            position, segments[0].until
        ):
            segments.popleft()
        return segments[0] if segments else None

    def arrive(self, step: int) -> None:
        went, self.replaying = self._went, None
        if went is None:
            return
        first, ahead = went.position.step if went.position else 0, went.skips.after(step)
        message = f"back at the end of step {step}" + f", by replay from {first}" * (first < step)
        message += f"; {name_spans(ahead)} will be skipped" * bool(ahead)
        message += f"; the later checkpoints are in {went.aside}" * bool(went.aside)
        result = {"step": step, "replayed": step - first, "skips": list(map(list, ahead))}
        self._out.say("rewound", message, "green", **result)
        if request := self._request:
            self._request = None
            self._out.append(Answer(request, {"message": message, **result}))

    def fail(self, reason: str) -> None:
        """Answers the client of a replay that will not arrive soon."""
        if request := self._request:
            self._request = None
            self._out.refuse(request, reason)

    def close(self) -> None:
        self.fail("the run has ended in the replay, which its next start takes up")
        if self.waiting and self.waiting.request:
            self._out.refuse(self.waiting.request, "the run has ended; give the command again")
        self.waiting = None

    def _inform(self, asked: RewindAsked, text: str) -> None:
        if asked.request:
            self._out.append(Inform(asked.request, text))
