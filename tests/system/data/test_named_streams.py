"""`tenure.Streams` in real runs: pairing and windows hold through ranks and faults."""

import pytest

from harness import JOBS, ROOT, Lab, read_lines


def test_pairing_and_windows_survive_three_ranks_and_a_killed_consumer(tmp_path):
    with Lab(tmp_path) as lab:
        output = lab.tenure("start", JOBS / "streamed.py", "--ranks", 3).stdout
        assert [event["cause"] for event in lab.events("recovered")] == ["killed by SIGKILL"]
    assert "stream groups coarse+fine (14), other (47)" in output
    assert "an epoch covers only 14 of the 47 start times of the group other" in output
    seen = {tuple(row) for row in read_lines(tmp_path / "seen")}  # A replay adds nothing new.
    for epoch, window in enumerate([2, 2, 4]):
        rows = [row for row in seen if row[0] == epoch]
        assert sorted(fine for _, fine, _, _, _ in rows) == list(range(14))
        assert all(fine == coarse and size == window for _, fine, coarse, _, size in rows)
        assert len({other for _, _, _, other, _ in rows}) == 14


def test_streams_that_do_not_pair_are_refused_with_status_2(tmp_path):
    with Lab(tmp_path) as lab:
        output = lab.tenure("start", JOBS / "streamed.py", "--", "2000-01-05", expect=2).stdout
    assert output.startswith("tenure: the streams 'coarse' and 'fine' share an objective, but")


@pytest.mark.slow
def test_the_climate_example_beats_plain_interpolation(tmp_path):
    with Lab(tmp_path) as lab:
        lab.tenure("start", ROOT / "examples/climate_downscaling.py", "--steps", 130)
        last = lab.metrics()[-1]
    for name in ("by2", "by4"):
        assert last[f"rmse_{name}"] < last[f"rmse_{name}_plain"] / 2
