"""How long the supervisor waits for things. The variable `TENURE_LIMITS` changes these."""

import json
import os
import sys

import attrs


@attrs.frozen(kw_only=True)
class Limits:
    checkpoint_s: float = 600.0
    """Between two checkpoints."""
    hold_s: float = 600.0
    """The state stays in memory for this long when the last checkpoint cannot be written."""
    silence_s: float = 10.0
    """After this a host counts as lost."""
    slow_s: float = 30.0
    """After this a wait that has no limit gets a warning."""
    least_meeting_s: float = 120.0
    """For the ranks to form their process group, however short `step_timeout` is."""
    contested_s: float = 5.0
    """A replacement that has not taken over by now gives way to a newer one, or to a pause."""
    unattended_s: float = 60.0
    """The same, for one whose client left without ever waiting for it."""
    lingering_s: float = 3.0
    """A killed rank that is still there after this makes the run save a checkpoint."""
    reaping_s: float = 30.0
    """And after this, fail."""
    parting_s: float = 30.0
    """A run that ends waits this long for a tracker or a mirror that is down, or for `--notify`."""


def _parse(text: str) -> Limits:
    try:
        limits = Limits(**json.loads(text))
        if all(seconds >= 0 for seconds in attrs.astuple(limits)):
            return limits
    except (TypeError, ValueError):
        pass
    names = ", ".join(attrs.fields_dict(Limits))
    sys.exit(f"tenure: TENURE_LIMITS must be a JSON object of seconds for {names}; it is {text!r}")


LIMITS = _parse(os.environ.get("TENURE_LIMITS") or "{}")
