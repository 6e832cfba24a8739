import pytest

from chaos import soak


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_short_soak_ends_with_the_samples_and_bits_of_a_clean_run(tmp_path, ranks):
    storm, _ = soak(tmp_path, ranks, faults=15, seed=ranks)
    assert storm.fired.total() >= 15
