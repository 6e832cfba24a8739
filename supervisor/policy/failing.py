"""Decides what follows from a failure, given all else that the run is doing.

The failed step may be skipped, new code may be rolled back, and the run may try again, be held or
end. `recovery.py` judges the failure by itself, and `outage.py` tells the user of it.
"""

from tenure.actors.phases import Phase
from tenure.job.errors import FailureKind, Refusal
from tenure.job.schedule import Position
from tenure.supervisor.plan import Plan
from tenure.supervisor.policy import commands
from tenure.supervisor.policy.commands import RunState
from tenure.supervisor.policy.course import Course
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.modes import Goal
from tenure.supervisor.policy.recovery import Retry, Shrink, StopRetrying


def on_failure(
    course: Course, failure: Failure, plan: Plan, is_standbys_fault: bool = False
) -> None:
    """Takes in a failure that has ended an attempt, or has kept one from starting."""
    trial = course.replacing.trial
    # A replay must repeat the past exactly, so it may neither skip a step nor split it anew.
    may_adapt = course.options.restarts and not course.rewinding.replay
    if may_adapt and course.skipping.on_failure(failure, plan.summary.policy):
        return course.outage.on_retry(failure, course.stopped_training_s)
    # What standbys have caused says nothing about the job, so it uses up no retry. Above all
    # it must not halve the microbatch, which would change the bits.
    verdict = Retry() if is_standbys_fault else _judge(course, failure, plan, may_adapt)
    replacing = course.replacing
    has_cure_waiting = replacing.is_ready or replacing.needs_gpus or course.rewinding.asked
    if failure.kind is FailureKind.UNREAPED:
        return _give_up(course, failure)
    if isinstance(verdict, Shrink) and not (trial and trial.abandoned):
        course.replacing.set_microbatch(verdict.microbatch)
        course.outage.on_halved(failure, verdict.microbatch)
    elif trial:
        return course.roll_back(Refusal(str(failure), failure.detail))
    elif isinstance(verdict, StopRetrying) and not has_cure_waiting:
        return _give_up(course, failure)
    course.outage.on_retry(failure, course.stopped_training_s)
    if isinstance(verdict, Retry) and verdict.delay_s:
        course.retry_at_s = course.out.now_s + verdict.delay_s
        course.out.append(commands.Wake(verdict.delay_s))


def _judge(
    course: Course, failure: Failure, plan: Plan, may_adapt: bool
) -> Retry | Shrink | StopRetrying:
    retries = plan.summary.policy.retries + course.options.spare_retries
    # Ranks that have never met will not meet the next time either.
    hangs_in_set_up = failure.kind is FailureKind.HANG and failure.phase is Phase.SETUP
    if not course.options.restarts or (hangs_in_set_up and course.state is RunState.STARTING):
        retries = 0
    microbatch = plan.microbatch if may_adapt else None
    return course.recovery.on_failure(failure, retries, microbatch, plan.largest_share)


def _give_up(course: Course, failure: Failure) -> None:
    """Ends or holds the run after a failure that no retry will get past."""
    if failure.kind is FailureKind.CLEAN_EXIT:
        course.out.say("exited", f"the job called {failure.cause}")
        schedule = course.replacing.next_generation.plan.schedule
        is_final = schedule.is_final(course.snapshot or Position())
        return course.end(RunState.COMPLETED if is_final else RunState.STOPPED)
    holds = course.options.hold and failure.kind is not FailureKind.UNREAPED
    is_before_the_loop = failure.phase is not None and failure.phase <= Phase.RESTORE
    is_wrong_input = failure.kind is FailureKind.REFUSAL and is_before_the_loop
    if is_wrong_input and course.state is RunState.STARTING and not holds:
        course.refusal = Refusal(failure.cause, failure.detail)
        return course.end(RunState.FAILED)
    course.failure = failure
    course.rewinding.refuse_replay(f"the replay has failed: {failure}")
    course.outage.on_lasting(course.recovery.streak)
    course.recovery.streak.clear()
    if not holds:
        course.end(RunState.FAILED)
    elif course.goal is not Goal.STOP:
        course.pausing.goal = Goal.HOLD
        course.save_progress()
        message = f"held at step {course.step}; fix the job and run `tenure replace`"
        course.out.say("held", message, "yellow", step=course.step, cause=str(failure))
