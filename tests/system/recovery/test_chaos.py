"""Random faults at random moments leave the samples and the bits of a clean run."""

import pytest
from devices import need_gpus

from chaos import soak

cuda = pytest.mark.cuda


@pytest.mark.parametrize(
    ("ranks", "nodes", "kind", "faults"),
    [
        (2, 1, "frozen", 12),
        pytest.param(2, 1, "script+warm", 10, marks=pytest.mark.slow),
        pytest.param(1, 1, "plain", 15, marks=pytest.mark.slow),
        pytest.param(2, 1, "streamed+warm", 15, marks=pytest.mark.slow),
        pytest.param(3, 1, "streamed+sharded", 15, marks=[pytest.mark.sharded, pytest.mark.slow]),
        pytest.param(2, 1, "zero+warm", 8, marks=[pytest.mark.sharded, pytest.mark.slow]),
        pytest.param(1, 2, "plain", 15, marks=[pytest.mark.hosts, pytest.mark.slow]),
        pytest.param(2, 1, "peft+frozen+compiled+warm", 5, marks=pytest.mark.slow),
        pytest.param(1, 1, "cuda+frozen+warm", 8, marks=cuda),
        pytest.param(2, 1, "cuda+script", 8, marks=cuda),
        pytest.param(1, 1, "cuda+script+warm", 10, marks=[cuda, pytest.mark.slow]),
        pytest.param(2, 1, "cuda+streamed", 15, marks=[cuda, pytest.mark.slow]),
        pytest.param(2, 1, "cuda+sharded+warm", 10, marks=[cuda, pytest.mark.slow]),
        pytest.param(2, 1, "cuda+zero", 8, marks=[cuda, pytest.mark.slow]),
        pytest.param(1, 2, "cuda", 10, marks=[cuda, pytest.mark.hosts, pytest.mark.slow]),
    ],
)
@pytest.mark.timeout(480)  # The soak with peft takes three minutes on two busy cores.
def test_a_short_soak_with_nothing_named_ends_with_the_samples_and_bits_of_a_clean_run(
    tmp_path, ranks, nodes, kind, faults
):
    if "cuda" in kind:
        need_gpus(ranks * nodes)
    standby = "warm" if "warm" in kind else None
    storm, _ = soak(tmp_path, ranks, faults, seed=ranks, nodes=nodes, kind=kind, standby=standby)
    assert storm.takeovers or "warm" not in kind
    assert storm.fired.total() >= faults
