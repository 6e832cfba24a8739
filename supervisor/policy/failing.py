"""Decides what follows from a failure, given all else that the run is doing.

The failed step may be skipped, new code may be rolled back, and the run may try again, be held or
end. `recovery.py` judges the failure by itself, and `outage.py` tells the user of it.
"""

from tenure.actors.phases import Phase
from tenure.job import wording
from tenure.job.errors import FailureKind, Refusal
from tenure.job.schedule import Position
from tenure.supervisor.plan import Plan
from tenure.supervisor.policy import commands
from tenure.supervisor.policy.advice import advice_on
from tenure.supervisor.policy.commands import RunState
from tenure.supervisor.policy.facts import RunFacts
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.policy.modes import Goal
from tenure.supervisor.policy.recovery import Retry, Shrink, StopRetrying


def on_failure(
    run: RunFacts, failure: Failure, plan: Plan, is_standbys_fault: bool = False
) -> None:
    """Takes in a failure that has ended an attempt, or has kept one from starting."""
    trial = run.replacing.trial
    # A replay must repeat the past exactly, so it may neither skip a step nor split it anew.
    may_adapt = run.options.restarts and not run.rewinding.replay
    if may_adapt and run.skipping.on_failure(failure, plan.summary.policy):
        return run.outage.on_retry(failure, run.stopped_training_s)
    # What standbys have caused says nothing about the job, so it uses up no retry. Above all
    # it must not halve the microbatch, which would change the bits.
    verdict = Retry() if is_standbys_fault else _judge(run, failure, plan, may_adapt)
    replacing = run.replacing
    has_cure_waiting = replacing.is_ready or replacing.needs_gpus or run.rewinding.asked
    if failure.kind is FailureKind.UNREAPED:
        return _give_up(run, failure, plan)
    if isinstance(verdict, Shrink) and not (trial and trial.abandoned):
        run.replacing.set_microbatch(verdict.microbatch)
        run.outage.on_halved(failure, verdict.microbatch)
    elif trial:
        return run.roll_back(Refusal(str(failure), failure.detail))
    elif isinstance(verdict, StopRetrying) and not has_cure_waiting:
        return _give_up(run, failure, plan)
    run.outage.on_retry(failure, run.stopped_training_s, _name_retry(run, failure, plan))
    if isinstance(verdict, Retry) and verdict.delay_s:
        run.retry_at_s = run.out.now_s + verdict.delay_s
        run.out.append(commands.Wake(verdict.delay_s))


def _name_retry(run: RunFacts, failure: Failure, plan: Plan) -> str:
    """Returns a phrase such as "retry 2 of 3", or an empty string for a failure that is new."""
    streak, retries = run.recovery.streak, _retries(run, plan)
    is_repeated = 1 < len(streak) <= retries and streak[-1] is failure
    return f"retry {len(streak)} of {retries}" if is_repeated else ""


def _retries(run: RunFacts, plan: Plan) -> int:
    return plan.summary.policy.retries + run.options.spare_retries


def _judge(
    run: RunFacts, failure: Failure, plan: Plan, may_adapt: bool
) -> Retry | Shrink | StopRetrying:
    retries = _retries(run, plan)
    # Ranks that have never met will not meet the next time either.
    hangs_in_set_up = failure.kind is FailureKind.HANG and failure.phase is Phase.SETUP
    if not run.options.restarts or (hangs_in_set_up and run.state is RunState.STARTING):
        retries = 0
    microbatch = plan.microbatch if may_adapt else None
    return run.recovery.on_failure(failure, retries, microbatch, plan.largest_share)


def _give_up(run: RunFacts, failure: Failure, plan: Plan) -> None:
    """Ends or holds the run after a failure that no retry will get past."""
    if failure.kind is FailureKind.CLEAN_EXIT:
        run.out.say("exited", f"{wording.program()} called {failure.cause}")
        schedule = run.replacing.next_generation.plan.schedule
        is_final = schedule.is_final(run.snapshot or Position())
        return run.end(RunState.COMPLETED if is_final else RunState.STOPPED)
    holds = run.options.hold and failure.kind is not FailureKind.UNREAPED
    is_before_the_loop = failure.phase is not None and failure.phase <= Phase.RESTORE
    is_wrong_input = failure.kind is FailureKind.REFUSAL and is_before_the_loop
    if is_wrong_input and run.state is RunState.STARTING and not holds:
        run.refusal = Refusal(failure.cause, failure.detail)
        return run.end(RunState.FAILED)
    run.failure = failure
    run.rewinding.refuse_replay(f"the replay has failed: {failure}")
    options = run.options
    could_hold = options.restarts and not (holds or options.is_check or options.only_rewinds)
    run.outage.on_lasting(run.recovery.streak, advice_on(failure, plan, could_hold=could_hold))
    run.recovery.streak.clear()
    if not holds:
        run.end(RunState.FAILED)
    elif run.goal is not Goal.STOP:
        run.pausing.goal = Goal.HOLD
        run.save_progress()
        message = f"held at step {run.step}; fix {wording.program()} and run `tenure replace`"
        run.out.say("held", message, "yellow", step=run.step, cause=str(failure))
