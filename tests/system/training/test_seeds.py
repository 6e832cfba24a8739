"""Every seed that a job sets shapes its run, and no draw escapes the run's seeds."""

import ast
import json

import pytest
from operating import notes

from harness import JOBS, Lab

JOB = JOBS / "seeded.py"


def drawn(lab, *options):
    lab.tenure("start", JOB, *options)
    return ast.literal_eval(notes(lab, "drawn")[-1][0])


def differing(one, other):
    return {place.rstrip("0123456789") for place in one if one[place] != other[place]}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("seeds")) as lab:
        yield lab


@pytest.mark.parametrize(
    ("place", "shaped"),
    [
        ("import.torch", {"import", "set-up", "step", "order", "samples"}),
        ("import.random", {"import", "set-up", "step", "order", "samples"}),
        # With this seed, `--inline` has to import the job again in a new interpreter.
        pytest.param(
            "job", {"import", "set-up", "step", "order", "samples"}, marks=pytest.mark.slow
        ),
        ("train.torch", {"set-up", "step", "order", "samples"}),
        ("train.numpy", {"set-up", "step", "order", "samples"}),
        ("held", {"step", "order", "samples"}),
    ],
)
def test_a_sweep_over_a_seed_varies_all_that_follows_it_and_can_be_repeated(lab, place, shaped):
    first = drawn(lab, "--fresh", "--", "draws=1", f"{place}=1")
    second = drawn(lab, "--fresh", "--", "draws=1", f"{place}=2")
    assert differing(first, second) == shaped
    assert first == drawn(lab, "--fresh", "--inline", "--", "draws=1", f"{place}=1")


def test_a_kill_a_stop_and_a_rewind_repeat_every_draw_whatever_the_seeds_come_from(tmp_path):
    arguments = "--", "import.numpy=any", "train.torch=any"
    with Lab(tmp_path) as lab:
        lab.env["KILL"] = "1"
        drawn(lab, "--steps", 2, *arguments)
        first = drawn(lab, "--steps", 4, "--workers", 2, *arguments)
        assert (tmp_path / "fired-kill").exists()
        assert any("goes on with its own" in each["message"] for each in lab.events("notice"))
        assert not lab.events("warning")
        listed = json.loads(lab.tenure("samples", 3, "--json").stdout)
        assert [each["index"] for each in listed] == first["order3"]
        lab.tenure("rewind", 1)
        assert differing(first, drawn(lab, "--steps", 4, *arguments)) == {"set-up"}


@pytest.mark.parametrize(
    ("seeds", "different"), [("train.torch=5", 1), ("train.numpy=5 by_rank=1", 2)]
)
def test_the_ranks_draw_alike_in_a_step_unless_the_job_seeds_them_apart(tmp_path, seeds, different):
    with Lab(tmp_path) as lab:
        lab.env["KILL"] = "1"
        lab.tenure("start", JOB, "--ranks", 2, "--", *seeds.split())
        assert lab.events("recovered") and not lab.events("warning")
        each = [frozenset(notes(lab, f"steps-{rank}")) for rank in (0, 1)]
        assert len(set(each)) == different and [len(rows) for rows in each] == [3, 3]


def test_a_stream_with_generators_of_its_own_making_survives_its_worker(tmp_path):
    source = """
        import random, faults, numpy as np, tenure

        def items():
            for at, item in enumerate(np.random.default_rng().permutation(200)):
                if at == 120 and faults.first_time("worker"):
                    faults.inflict("kill")
                yield int(item), random.Random().random()

        def train(run):
            batches = [x.tolist() for step in run.steps() for x, _ in step.microbatches()]
            seen = sum(batches, [])
            faults.note("seen", sorted(seen[:200]) == list(range(200)), seen[:200] != seen[200:])

        job = tenure.Job(train=train, data=items, batch_size=10, epochs=2)
    """
    with Lab(tmp_path) as lab:
        lab.tenure("start", lab.write(source))
        assert lab.events("worker_restarted") and not lab.events("warning")
        assert notes(lab, "seen") == [("True", "True")]
