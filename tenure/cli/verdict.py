"""This module compares the two traces of `tenure check`, and says how to mend what differs.

A trace has a digest of each sample and of the state before each step. Each entry has a kind:

- `sample` is a sample of the step.
- `kept` is a named object's state dict, or `run.state`.
- `trained` is a trained tensor outside those. It is in a trace only once it has changed.
- `variable` is anything else that the loop has changed.

A difference in a variable is no fault by itself, since it may be a timer. It may show a cause.
"""

from collections.abc import Collection

Trace = dict[tuple[int, str, str], str]
"""A trace maps (step, kind, name) to a digest. A step's state is taken before its samples."""

_MOST_NAMED = 6


def first_difference(
    reference: Trace,
    disturbed: Trace,
    kill_after: Collection[int],
    is_streamed: bool = False,
    is_script: bool = False,
) -> str:
    """Describes the first harmful difference and its likely cure, or returns "" if there is none.

    `kill_after` has the steps after which the disturbed run was killed.
    """
    order = {key: at for at, key in enumerate(reference | disturbed)}
    differing = [key for key in order if reference.get(key) != disturbed.get(key)]
    in_both = [key for key in differing if key in reference and key in disturbed]
    harmful = [key for key in differing if key[1] in ("kept", "sample")]
    harmful += [key for key in in_both if key[1] == "trained"]
    if not harmful:
        return ""
    # Within one step the state comes first, and otherwise the traces' own order decides.
    step, kind, name = min(harmful, key=lambda key: (key[0], key[1] == "sample", order[key]))
    if kind == "sample" and is_streamed:
        return (
            f"sample {name} (step {step}) differs between the runs, so the stream gives other "
            "items when it is read again. It depends on the clock, on its process, on a generator "
            "that it makes without a seed, or on something that its lanes share. Draw from the "
            "global generators, which are seeded for each lane and epoch"
        )
    if kind == "sample":
        return (
            f"sample {name} (step {step}) differs between the runs. The dataset depends on its "
            "earlier calls, on the clock or its process, or on a generator that it makes without "
            "a seed in each call. Make it depend on the index alone, and draw from the global "
            "generators or from one that the dataset holds: those are seeded for each sample"
        )
    differs_from: dict[str, int] = {}
    for at, _, variable in sorted(key for key in in_both if key[1] == "variable"):
        if at <= step:
            differs_from.setdefault(variable, at)
    cure = _cure(name, step, differs_from, kill_after, is_script)
    return f"the state of {name} differs after step {step - 1}{cure}"


def _cure(
    name: str, step: int, differs_from: dict[str, int], kills: Collection[int], is_script: bool
) -> str:
    """Returns the rest of the sentence about state that differs before `step`.

    `differs_from` gives, for each variable, the step before which it first differed.
    """
    if step - 1 in kills and not name.startswith("run.state"):
        return (
            ", as soon as it is restored: its load_state_dict does not put back all that its "
            "state_dict gives"
        )
    if step - 1 in kills:
        return (
            ", as soon as it is restored: the code before the loop changes it again at each "
            "restart. Use run.state.setdefault there"
        )
    if step - 1 < min(kills):
        return (
            ", before any kill, so the training itself is not deterministic. Look for the clock, "
            "a generator without a seed, or kernels that torch.use_deterministic_algorithms names"
        )
    last_kill = max(kill for kill in kills if kill < step)
    since_restart = [variable for variable, since in differs_from.items() if since > last_kill]
    clue = f" These differ too: {', '.join(since_restart[:_MOST_NAMED])}" if since_restart else ""
    remedy = "Give run.keep an object whose state_dict and load_state_dict save it"
    if is_script:
        remedy = "Hold it in a variable or an attribute that the loop can reach"
    return (
        ", following a restart. The loop depends on something that does not come back: an object "
        "that is ignored, a library's global, a file, or state outside Python. "
        f"{remedy}.{clue}"
    ).removesuffix(".")


def unreached(reached: int, declared: int | None, epoch_steps: int | None) -> str:
    """Says which of the job's steps the check did not run, or returns "" if it ran them all.

    `declared` is the job's own number of steps, which is None if that is not known in advance.
    """
    if declared is None:
        return f"not reached: any steps after {reached:,}; --steps N goes further"
    if reached >= declared:
        return ""
    steps = f"step {declared:,}"
    if declared > reached + 1:
        steps = f"steps {reached + 1:,} to {declared:,}"
    epoch = ""
    if reached <= (epoch_steps or 0) < declared:
        epoch = f", such as a new epoch after step {epoch_steps:,}"
    return f"not reached: {steps}, and what first happens there{epoch}; --steps N goes further"
