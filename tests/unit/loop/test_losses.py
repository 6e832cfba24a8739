"""A loss that is not finite draws a warning only if the training does not get over it."""

import math
from types import SimpleNamespace

import torch

from tenure.actors.runtime.descriptors import shared_memory
from tenure.job import wording
from tenure.loop.losses import Losses


def warnings_for(*steps):
    """Each step is the list of its losses."""
    attempt = SimpleNamespace(generation=1, microbatch=1, start=SimpleNamespace(step=0))
    assignment = SimpleNamespace(own_ranks=[0], ranks=1, attempt=attempt)
    warnings = []
    losses = Losses(shared_memory("losses"), assignment, 0, warnings.append)
    for number, values in enumerate(steps, 1):
        for value in values:
            losses.note(number, torch.tensor(value))
    return warnings


def test_overflows_that_a_scaler_passes_over_draw_no_warning():
    bad, good = [math.inf, math.nan, math.nan], [1.0]
    assert warnings_for(bad, good, bad, bad, good, bad) == []


def test_a_loss_that_stays_bad_is_named_once_by_its_first_step():
    wording.use(is_script=True)
    bad = [1.0, math.nan]
    (warning,) = warnings_for(bad, [1.0], *[bad] * 5, [1.0], *[bad] * 5)
    assert "the loss is nan in step 3" in warning and "`--policy loss_limit=LIMIT`" in warning
