"""New runs get the samples, the seeds and the bits that they have always had."""

import json

import pytest

from harness import JOBS, ROOT, Lab

GOLDEN = ROOT / "tests" / "fixtures" / "golden-bits.json"


def result_of(folder, kind):
    with Lab(folder) as lab:
        lines = lab.tenure("start", JOBS / "golden.py", "--", kind).stdout.splitlines()
        weights = next(line for line in lines if line.startswith("weights"))
        return {"weights": weights, "metrics": lab.metrics()}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("indexed", marks=pytest.mark.cold),
        "batched",
        "streamed",
        pytest.param("sharded", marks=pytest.mark.sharded),
    ],
)
def test_a_job_ends_with_the_recorded_bits(tmp_path, kind):
    assert result_of(tmp_path, kind) == json.loads(GOLDEN.read_text())[kind]
