"""Says what the user can do about a failure that no retry has got past."""

from tenure.actors.phases import Phase
from tenure.job import wording
from tenure.job.errors import FailureKind
from tenure.job.kinds import SourceKind
from tenure.supervisor.plan import Plan
from tenure.supervisor.policy.failure import Failure


def advice_on(failure: Failure, plan: Plan, *, could_hold: bool) -> str:
    """Returns the advice, or an empty string if the failure's own message is all there is to say.

    `could_hold` says that the user's command takes `--hold` and `--inline`, and was given neither.
    """
    match failure.kind:
        case FailureKind.HANG if failure.phase is Phase.SETUP:
            return _on_meeting(plan)
        case FailureKind.HANG:
            limit = wording.policy("step_timeout", "SECONDS")
            return f"if the step was only slow, give it more time with {limit}"
        case FailureKind.MEMORY if failure.in_step:
            return _on_memory(plan)
        case FailureKind.DATA if failure.is_bad_sample and plan.kind is not SourceKind.STREAMED:
            substitute = wording.policy("on_bad_sample", "substitute")
            limit = wording.policy("sample_timeout", "SECONDS")
            return f"mend the sample, or let {substitute} replace it; a slow one needs {limit}"
        case FailureKind.DEATH if failure.rank is not None:
            return (
                "if nobody killed the process, the machine may have run out of memory, or a "
                "library's native code has crashed; `dmesg` tells which"
            )
        case FailureKind.ERROR if could_hold and failure.rank is not None:
            hold = "with --hold, a run that fails waits for your fix and `tenure replace`"
            return f"{hold}; with --inline, breakpoint() works" if plan.ranks == 1 else hold
    return ""


def _on_meeting(plan: Plan) -> str:
    calls = wording.pick(
        job="calls run.parallel on the same models", script="makes the same torch.distributed calls"
    )
    advice = f"check that every rank {calls}, and that none does long work while the others wait"
    if plan.nodes > 1:
        advice += "; the hosts must also reach each other on any port"
    return advice


def _on_memory(plan: Plan) -> str:
    if plan.summary.is_script:
        return "use a smaller batch, or more gradient accumulation"
    if plan.microbatch is None and plan.kind is not SourceKind.BATCHED:
        return "add --microbatch N, which splits each batch, and which Tenure halves if it must"
    return ""
