"""This module says in one line what holds a run back, for the status and the dashboard.

It adds advice only where the measurements show that following it would help. More workers, say, are
no use while every slot is taken or every core is busy.
"""

from typing import NamedTuple

import attrs

from tenure.job import wording
from tenure.job.declaration import Policy
from tenure.supervisor.records.slow_rank import SlowRank

SHORT_OF_DATA = 0.1
"""A run that waits for data for more than this share of its time is short of it."""
# Each entry is an activity, the share of the time above which it is reported, and the words for it.
_OTHERS = (
    ("evaluation", 0.5, "evaluating {} of the time: evaluate less often, or on fewer samples"),
    ("augmentation", 0.5, "augmenting {} of the time: defer less, so that the workers do more"),
    (
        "collate",
        0.15,
        'collating {} of the time: if collate keeps no state, set collate_in="workers"',
    ),
)
_STACK = "`tenure stack` shows where"


class Bottleneck(NamedTuple):
    """A `Bottleneck` is a line of text, and whether the user might do something about it."""

    text: str = ""
    needs_attention: bool = False


@attrs.frozen(kw_only=True)
class Measurements:
    """`Measurements` are the measurements of one host that the verdict goes by."""

    shares: dict[str, float]
    """The fraction of its recent time that the host's first rank spent on each activity."""
    workers: int | None = 1
    """It is None for a script, which has its own."""
    lanes: int = 0
    still_s: float = 0.0
    """For how long that rank has reported nothing, or 0 unless that is unusually long."""
    starved_s: float = 0.0
    """For how long no step has ended, or 0 unless that is unusually long."""
    doing: str = ""
    """Which rank that is, and in which phase it was last seen."""
    slow_rank: SlowRank | None = None
    slow_host: int | None = None
    """The host of the slow rank, in a run on several."""
    are_slots_full: bool = False
    are_cores_full: bool = False
    snapshot_gap: int = 0
    """The number of steps between the last two snapshots."""
    retained_steps: int = 1
    """For how many steps the slots can retain samples before a snapshot must free them."""
    policy: Policy = attrs.Factory(Policy)


def bottleneck(signs: Measurements) -> Bottleneck:
    """Returns the first verdict that applies, which is empty if nothing stands out."""
    if trouble := _trouble(signs):
        return Bottleneck(trouble, needs_attention=True)
    if (agreeing := signs.shares.get("agreeing", 0.0)) > 0.2:
        return Bottleneck(f"waiting for other ranks {agreeing:.0%} of the time, between steps")
    if (training := signs.shares.get("training", 0.0)) > 0.5:
        # A script loads its data within its steps, so we cannot say which of the two is the limit.
        limit = wording.pick(job="the model", script="the script's own code")
        return Bottleneck(f"training {training:.0%} of the time: {limit} is the limit")
    return Bottleneck()


def _trouble(signs: Measurements) -> str:
    shares = signs.shares
    if signs.workers == 0:
        return "no worker is loading data: try `tenure workers 2`"
    if signs.still_s:
        return f"nothing has moved for {signs.still_s:.0f} s ({signs.doing}): {_STACK}"
    if signs.slow_rank and not signs.starved_s:
        return _for_slow_rank(signs.slow_rank, signs.slow_host)
    if shares.get("waiting", 0.0) > SHORT_OF_DATA:
        return f"waiting for data {shares['waiting']:.0%} of the time{_for_data(signs)}"
    if shares.get("snapshot", 0.0) > 0.1:
        return f"taking snapshots {shares['snapshot']:.0%} of the time{_for_snapshots(signs)}"
    for name, limit, words in _OTHERS:
        if shares.get(name, 0.0) > limit:
            return words.format(f"{shares[name]:.0%}")
    return ""


def _for_slow_rank(slow: SlowRank, host: int | None) -> str:
    where = "" if host is None else f" (host {host})"
    late = f"{slow.late_s:.1f} s" if slow.late_s >= 1 else f"{slow.late_s * 1000:.0f} ms"
    return (
        f"rank {slow.rank}{where} is steadily slower than the rest, which wait {late} or more for "
        "it in each step: check its device, its data, and any work that only it does"
    )


def _for_data(signs: Measurements) -> str:
    """Returns the end of the sentence for a rank that waits for data."""
    if signs.starved_s:
        return f", and no step has ended for {signs.starved_s:.0f} s: {_STACK}"
    if signs.are_slots_full:
        return ", with every slot taken: start it again with more --slots"
    if signs.are_cores_full:
        return ", with every core busy: make samples cheaper to load"
    if 0 < signs.lanes <= (signs.workers or 0):
        return ", with a worker for each lane: a new run could have more lanes"
    return f": try more workers, as with `tenure workers {2 * (signs.workers or 1)}`"


def _for_snapshots(signs: Measurements) -> str:
    """Advises raising whichever limit forces the snapshots, since no other would help."""
    has_slots = signs.workers is not None
    for name in ("snapshot_every", "checkpoint_every"):
        every = getattr(signs.policy, name)
        is_first_limit = not has_slots or (every or 0) <= signs.retained_steps
        if every and is_first_limit and signs.snapshot_gap >= every:
            return f": try a larger {wording.policy(name, 'STEPS')}"
    if has_slots and signs.snapshot_gap >= signs.retained_steps:
        return ", to free slots: start it again with more --slots"
    return ""
