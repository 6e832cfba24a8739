"""What two traces of one job differ in, and the cure for that."""

from collections.abc import Collection

Trace = dict[tuple[int, str, str], str]
"""A digest by step, kind and name. State is from before the step, and so before its samples."""

_MOST_NAMED = 6


def first_difference(
    calm: Trace, rough: Trace, kill_after: Collection[int], is_streamed: bool = False
) -> str:
    order = {key: at for at, key in enumerate(calm | rough)}
    differing = [key for key in order if calm.get(key) != rough.get(key)]
    # What is not kept matters only if it changes something that is.
    harmful = [key for key in differing if key[1] in ("kept", "sample")]
    if not harmful:
        return ""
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
    first: dict[tuple[str, str], int] = {}
    for key in sorted(differing):
        if key[0] <= step and key in calm and key in rough:
            first.setdefault(key[1:], key[0])
    return (
        f"the state of {name} differs after step {step - 1}{_cure(name, step, first, kill_after)}"
    )


def _cure(name: str, step: int, first: dict[tuple[str, str], int], kills: Collection[int]) -> str:
    """`first` has the step before which each thing first differed."""

    def names(*kinds: str, at_restart: bool) -> str:
        found = [
            n for (k, n), at in first.items() if k in kinds and (at - 1 in kills) == at_restart
        ]
        return ", ".join(found[:_MOST_NAMED])

    if step - 1 in kills and name != "run.state":
        return (
            ", as soon as it is restored: its load_state_dict does not put back all that its "
            "state_dict gives"
        )
    if step - 1 in kills:
        return (
            ", as soon as it is restored: the code before the loop changes it again in each "
            "incarnation. Use run.state.setdefault there"
        )
    if generators := names("generator", at_restart=False):
        return f", and this has no seed: {generators}. Give it one, and add it to run.keep"
    if step - 1 < min(kills):
        return (
            ", before any kill, so the job itself is not deterministic. Look for the clock, a "
            "generator without a seed, or kernels that torch.use_deterministic_algorithms names"
        )
    if unkept := names("unkept", "generator", at_restart=True):
        return f", since this is not kept: {unkept}. Add it to run.keep"
    if omitted := names("omitted", at_restart=True):
        return f", since this does not come back: {omitted}. Add it to its object's state_dict"
    if variables := names("variable", at_restart=True):
        return (
            f", following a restart that reset these: {variables}. Put what the loop depends on in "
            "run.state, or in run.keep if it is a tensor that is changed in place"
        )
    return (
        ", following a restart. Something that the loop changes is not kept, such as an iterator, "
        "a hook or a replaced layer: make it again before the loop, from run.completed_steps"
    )


def unreached(reached: int, declared: int | None, epoch_steps: int | None) -> str:
    """Empty if the check ran all of the job."""
    if declared is None:
        return f"not reached: any steps after {reached:,}; --steps N goes further"
    if reached >= declared:
        return ""
    steps = (
        f"steps {reached + 1:,} to {declared:,}" if declared > reached + 1 else f"step {declared:,}"
    )
    epoch = (
        f", such as a new epoch after step {epoch_steps:,}"
        if reached <= (epoch_steps or 0) < declared
        else ""
    )
    return f"not reached: {steps}, and what first happens there{epoch}; --steps N goes further"
