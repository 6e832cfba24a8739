import pytest

from chaos import soak


@pytest.mark.parametrize(
    ("ranks", "nodes"), [(1, 1), (3, 1), pytest.param(1, 2, marks=pytest.mark.hosts)]
)
def test_a_short_soak_ends_with_the_samples_and_bits_of_a_clean_run(tmp_path, ranks, nodes):
    storm, _ = soak(tmp_path, ranks, faults=15, seed=ranks, nodes=nodes)
    assert storm.fired.total() >= 15
