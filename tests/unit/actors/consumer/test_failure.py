"""A failure's one line names its cause."""

import pytest
from torch._utils import ExceptionWrapper

from tenure.actors.consumer.failure import describe
from tenure.actors.phases import Phase
from tenure.job.errors import FailureKind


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


@pytest.mark.parametrize("is_misconfigured", [False, True])
def test_a_crash_under_hydra_is_retried_and_a_bad_configuration_is_not(is_misconfigured):
    from hydra._internal.utils import run_and_report
    from hydra.errors import ConfigCompositionException

    def main():
        raise (ConfigCompositionException if is_misconfigured else OSError)("the cause")

    with pytest.raises(SystemExit) as raised:
        run_and_report(main)
    failed = describe(raised.value, Phase.FORWARD)
    assert (failed.kind is FailureKind.EXIT) == is_misconfigured
    assert failed.fault.summary == ("the cause" if is_misconfigured else "OSError: the cause")
