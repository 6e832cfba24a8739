"""Several hosts use all of their data, and all go by the run's seeds and arguments."""

import shutil

import pytest
from cluster import Hosts
from operating import advance, next_row, notes

from harness import JOBS

UNEVEN = """
    import faults, torch, tenure

    def items():
        yield from range(22, 120) if torch.utils.data.get_worker_info().id else range(22)

    def train(run):
        weight = torch.nn.Parameter(torch.zeros(()))
        run.keep(weight=weight)
        for step in run.steps():
            for x in step.microbatches():
                step.backward(weight * x.float().mean())
                {collective}
            faults.note("steps", step.epoch, len(step.indices), weight.grad.item(), *step.indices)
            weight.grad = None

    job = tenure.Job(train=train, data=items, lanes=2, batch_size=8, epochs=2{options})
"""


@pytest.mark.parametrize(
    ("options", "collective", "used"),
    [
        ("", "", (22, 98)),
        pytest.param(
            ", drop_last=True",
            "torch.distributed.all_reduce(x + 0)",
            (20, 96),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_host_with_a_long_lane_reads_on_after_the_other_has_run_out(
    tmp_path, options, collective, used
):
    with Hosts(tmp_path, 2) as hosts:
        for lab in hosts.labs:
            lab.write(UNEVEN.format(options=options, collective=collective))
        hosts.start_all()
        hosts.finish()
        rows = [notes(lab, "steps") for lab in hosts.labs]
        for own, count in zip(rows, used, strict=True):
            assert [sum(int(row[1]) for row in own if row[0] == e) for e in "01"] == [count] * 2
        for left, right in zip(*rows, strict=True):
            items = [*map(int, left[3:]), *(22 + int(at) for at in right[3:])]
            assert float(left[2]) == float(right[2]) == pytest.approx(sum(items) / len(items))
        counted = [[event["count"] for event in lab.events("left_out")] for lab in hosts.labs]
        assert counted == [[2, 2] if options else []] * 2


@pytest.mark.parametrize("emptied", [0, 1])
@pytest.mark.slow
def test_a_host_with_an_empty_disk_takes_up_the_runs_seeds_and_replaced_arguments(
    tmp_path, emptied
):
    source = (JOBS / "traced.py").read_text()
    source = source.replace(
        "def data", "torch.manual_seed(int.from_bytes(os.urandom(3)))\n\n\ndef data"
    )
    start = "--steps", 10**6, "--", "pace=0.02"
    with Hosts(tmp_path, 2) as hosts:
        for lab in hosts.labs:
            lab.write(source)
        hosts.start_all(*start)
        advance(hosts[0])
        hosts[1].tenure("replace", "--", "pace=0.02", "rate=0.002")
        hosts[0].tenure("stop")
        hosts.finish()
        conventions = hosts[0].checkpoint()["tenure"]["conventions"]
        assert hosts[1].checkpoint()["tenure"]["conventions"] == conventions
        shutil.rmtree(hosts[emptied].dir)
        hosts.start_all(*start)
        advance(hosts[0])
        assert next_row(hosts[0])["rate"] == 0.002  # It is the mean of both hosts'.
        hosts[0].tenure("stop")
        assert all("; exact)" in output for output in hosts.finish())
        assert hosts[emptied].checkpoint()["tenure"]["conventions"] == conventions
