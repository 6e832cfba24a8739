"""Holds the run's goal, and the requests that change it or must keep their order with those.

A pause, a resume and a checkpoint are served in the order of their arrival, so that `pause` and
then `checkpoint` saves the step at which the run has paused.
"""

from collections import deque

from tenure.job.errors import Refusal
from tenure.supervisor.policy.commands import Answer, Inform, Outbox
from tenure.supervisor.policy.events import CheckpointAsked, PauseAsked, ResumeAsked
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.modes import Goal

OrderedRequest = PauseAsked | ResumeAsked | CheckpointAsked


class Pausing:
    """Knows what the user wants the run to do, and which clients wait to hear that it has."""

    def __init__(self, out: Outbox) -> None:
        self.goal = Goal.TRAIN
        self.queue: deque[OrderedRequest] = deque()
        """Only a pause stays at the head for long, namely until the consumers have left."""
        self._out = out
        self._resumed: list[tuple[int, int]] = []
        """Each resume that waits for the consumers to be in their loop, and the step it came at."""

    @property
    def is_pause_waiting(self) -> bool:
        return self.goal is Goal.PAUSE and bool(self.queue)

    def ask(self, event: OrderedRequest) -> None:
        if self.queue:
            self._out.append(Inform(event.request, "waiting for an earlier request"))
        self.queue.append(event)

    def resume(self, request: int, step: int) -> bool:
        """Makes training the goal. Returns whether it was not the goal already."""
        if self.goal is Goal.TRAIN:
            self._out.append(Answer(request, {"message": "the run is not paused", "step": step}))
            return False
        self.goal = Goal.TRAIN
        self._out.say("unpaused", f"resuming from step {step}", step=step)
        self._resumed.append((request, step))
        return True

    def end_hold(self) -> None:
        """Lets a held run train again, because new code or a rewind may have cured it."""
        if self.goal is Goal.HOLD:
            self.goal = Goal.TRAIN

    def answer_resumes(self, failure: Failure | None) -> None:
        """Tells the clients that the run trains again, or of the failure that has prevented it."""
        for request, step in self._resumed:
            if failure:
                self._out.append(Answer(request, Refusal(str(failure))))
            else:
                result = {"message": f"resumed from step {step}", "step": step}
                self._out.append(Answer(request, result))
        self._resumed.clear()
