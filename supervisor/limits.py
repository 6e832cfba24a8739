"""This module has the supervisor's own time limits, as `LIMITS`.

The environment variable `TENURE_LIMITS` may hold a JSON object that changes any of them. The limits
on a job's steps and loads are not here, but in the job's `Policy`. A limit that waits for work on
the state has an allowance for its size added (see `tenure.job.allowances`).
"""

import json
import os
import sys

import attrs


@attrs.frozen(kw_only=True)
class Limits:
    """These are the limits in seconds. Their names are the documented keys of `TENURE_LIMITS`."""

    checkpoint_s: float = 600.0
    """This much time passes between two periodic checkpoints."""
    hold_s: float = 600.0
    """The state stays in memory for this long when the last checkpoint cannot be written."""
    silence_s: float = 10.0
    """A host that has been silent for this long counts as lost."""
    slow_s: float = 30.0
    """A wait that has no limit gets a line of progress after this long."""
    least_meeting_s: float = 120.0
    """The ranks get this long to form their process group, however short `step_timeout` is."""
    contested_s: float = 5.0
    """A replacement that has not taken over by then gives way to a newer one, or to a pause."""
    unattended_s: float = 60.0
    """A replacement is abandoned after this long if its client left without ever waiting for it."""
    lingering_s: float = 3.0
    """If a killed rank is still there after this long, the run saves a checkpoint."""
    reaping_s: float = 30.0
    """If that rank is still there this much later, the run fails."""
    warm_after_s: float = 60.0
    """A job that has trained for this long gets a warm standby by default, where that is safe."""
    parting_s: float = 30.0
    """A run that ends waits this long for a tracker or a mirror that is down, or for `--notify`."""


def _parse(text: str) -> Limits:
    """Reads `TENURE_LIMITS`. This runs on import, so a bad value exits with a plain message."""
    try:
        limits = Limits(**json.loads(text))
        if all(seconds >= 0 for seconds in attrs.astuple(limits)):
            return limits
    except (TypeError, ValueError):
        pass
    names = ", ".join(attrs.fields_dict(Limits))
    sys.exit(f"tenure: TENURE_LIMITS must be a JSON object of seconds for {names}; it is {text!r}")


LIMITS = _parse(os.environ.get("TENURE_LIMITS") or "{}")
