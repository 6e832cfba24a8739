"""Which rank a hang is laid to, and which rank counts are refused."""

import pytest

import tenure
from tenure.actors.phases import Phase
from tenure.job.summary import JobSummary
from tenure.supervisor.plan import check_summary
from tenure.supervisor.policy.failure import hung_rank


def stack(*threads):
    """As `faulthandler` writes it, with the main thread last."""
    return "\n\n".join(
        f'Thread 0x1 (most recent call first):\n  File "{path}", line 1 in {function}'
        for path, function in threads
    )


OWN = "job.py", "train"
ENGINE = "torch/autograd/graph.py", "_engine_run_backward"
IDLE = "threading.py", "_bootstrap"


@pytest.mark.parametrize(
    ("peer", "culprit"),
    [
        ((Phase.BACKWARD, stack(ENGINE)), (Phase.FORWARD, stack(OWN))),
        ((Phase.BACKWARD, stack(IDLE, ENGINE)), (Phase.BACKWARD, stack(IDLE, OWN))),
        ((Phase.WAITING, stack(OWN)), (Phase.UPDATE, stack(OWN))),
        ((Phase.BACKWARD, stack(ENGINE)), (Phase.UPDATE, stack(OWN))),
        # On a GPU the peers run ahead, and a backward hook has a thread of its own.
        ((Phase.UPDATE, stack(OWN)), (Phase.BACKWARD, stack(("job.py", "hook"), ENGINE))),
    ],
)
def test_the_rank_that_the_others_wait_for_is_blamed(peer, culprit):
    phases, stacks = zip(peer, culprit, peer, strict=True)
    assert hung_rank([False] * 3, phases, stacks) == 1


@pytest.mark.parametrize(("gpus", "ranks", "words"), [(0, 5, "batch of 4"), (2, 3, "only 2")])
def test_more_ranks_than_samples_or_gpus_are_refused(gpus, ranks, words):
    job = tenure.Job(train=print, data=range(8), batch_size=4, steps=1, ranks=ranks)
    with pytest.raises(tenure.JobError, match=words):
        check_summary(JobSummary.of(job), gpus)
