"""How long before its time limit a run must stop, so that its last checkpoint is safe."""

import attrs

LEAVING_S = 3.0
_GUESSED_BYTES_PER_S = 50e6
_GUESSED_SHARE = 0.1
_CAUTIOUS_SHARE = 0.5


@attrs.frozen(kw_only=True)
class Times:
    """What things take. 0 stands for what has not been timed."""

    step_s: float = 0.0
    write_s: float = 0.0
    mirror_s: float = 0.0


def is_guess_capped(allotted_s: float, size_bytes: int) -> bool:
    """Whether a slow disk could miss the limit, so that a write had better be timed soon."""
    return 3 * _guess_s(size_bytes) > _GUESSED_SHARE * allotted_s


def margin_s(allotted_s: float, size_bytes: int, latest: Times, longest: Times) -> float:
    """`latest` is of this start alone, while `longest` takes in what earlier starts remembered.

    The cautious margin allows for a slow step, a write that is under way and the last write. It is
    capped, or one bad figure would stop every start at once. What this start has measured is not.
    """
    guessed_s = min(_guess_s(size_bytes), _GUESSED_SHARE * allotted_s / 3)
    cautious_s = 1.5 * longest.step_s + 3 * (longest.write_s or guessed_s) + 2 * longest.mirror_s
    needed_s = latest.step_s + 1.25 * (latest.write_s + latest.mirror_s)
    return LEAVING_S + max(needed_s, min(cautious_s, _CAUTIOUS_SHARE * allotted_s))


def _guess_s(size_bytes: int) -> float:
    return 1 + size_bytes / _GUESSED_BYTES_PER_S
