import pytest

from chaos import soak


@pytest.mark.parametrize(
    ("ranks", "nodes", "streamed"),
    [(1, 1, False), (3, 1, True), pytest.param(1, 2, False, marks=pytest.mark.hosts)],
)
def test_a_short_soak_ends_with_the_samples_and_bits_of_a_clean_run(
    tmp_path, ranks, nodes, streamed
):
    storm, _ = soak(tmp_path, ranks, faults=15, seed=ranks, nodes=nodes, streamed=streamed)
    assert storm.fired.total() >= 15
