"""A failure's one line names its cause."""

import pytest
from torch._utils import ExceptionWrapper

from tenure.actors.consumer.failure import describe
from tenure.actors.phases import Phase


@pytest.mark.parametrize(
    ("cause", "summary"),
    [
        (OSError("truncated image\n  of 3 bytes"), "OSError: truncated image"),
        (KeyError("label"), "KeyError: 'label'"),
    ],
)
def test_an_error_in_a_loaders_worker_is_summed_up_by_its_own_message(cause, summary):
    cause.__context__ = type(cause)("an earlier one")
    where = "in DataLoader worker process 1"
    with pytest.raises(type(cause)) as raised:
        ExceptionWrapper((type(cause), cause, None), where).reraise()
    assert describe(raised.value, Phase.FORWARD).fault.summary == f"{summary} ({where})"
