"""This module compares the two traces of `tenure check`, and says how to mend what differs.

A trace has a digest of each sample and of the state before each step. Each entry has a kind:

- `sample` is a sample of the step.
- `kept` is an object in `run.keep`, or `run.state`.
- `unkept` is an object that `run.keep` would take, and `generator` is such a random generator.
- `variable` is a plain value that the loop can see.
- `omitted` is an attribute of a kept object.

Only a difference in a sample or in kept state is a fault. The other kinds serve to find its cause.
"""

from collections.abc import Collection

Trace = dict[tuple[int, str, str], str]
"""A trace maps (step, kind, name) to a digest. A step's state is taken before its samples."""

_MOST_NAMED = 6


def first_difference(
    reference: Trace, disturbed: Trace, kill_after: Collection[int], is_streamed: bool = False
) -> str:
    """Describes the first harmful difference and its likely cure, or returns "" if there is none.

    `kill_after` has the steps after which the disturbed run was killed.
    """
    order = {key: at for at, key in enumerate(reference | disturbed)}
    differing = [key for key in order if reference.get(key) != disturbed.get(key)]
    harmful = [key for key in differing if key[1] in ("kept", "sample")]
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
    differs_from: dict[tuple[str, str], int] = {}
    for key in sorted(differing):
        if key[0] <= step and key in reference and key in disturbed:
            differs_from.setdefault(key[1:], key[0])
    cure = _cure(name, step, differs_from, kill_after)
    return f"the state of {name} differs after step {step - 1}{cure}"


def _cure(
    name: str, step: int, differs_from: dict[tuple[str, str], int], kills: Collection[int]
) -> str:
    """Returns the rest of the sentence about kept state that differs before `step`.

    `differs_from` gives, for each (kind, name), the step before which it first differed. The causes
    are tried from the most certain to the least.
    """

    def names(*kinds: str, at_restart: bool) -> str:
        """Lists what began to differ right after a kill, or else what began at another time."""
        found = [
            entry
            for (kind, entry), since in differs_from.items()
            if kind in kinds and (since - 1 in kills) == at_restart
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
