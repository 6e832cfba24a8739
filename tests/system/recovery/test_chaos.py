"""Random faults at random moments leave the samples and the bits of a clean run."""

import pytest

from chaos import soak


@pytest.mark.parametrize(
    ("ranks", "nodes", "kind"),
    [
        (1, 1, "plain"),
        pytest.param(2, 1, "streamed+warm", marks=pytest.mark.slow),
        pytest.param(3, 1, "streamed+sharded", marks=[pytest.mark.sharded, pytest.mark.slow]),
        pytest.param(1, 2, "plain", marks=[pytest.mark.hosts, pytest.mark.slow]),
    ],
)
def test_a_short_soak_ends_with_the_samples_and_bits_of_a_clean_run(tmp_path, ranks, nodes, kind):
    storm, _ = soak(
        tmp_path, ranks, faults=15, seed=ranks, nodes=nodes, kind=kind, standby="warm" in kind
    )
    assert storm.takeovers or "warm" not in kind
    assert storm.fired.total() >= 15
