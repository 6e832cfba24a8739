"""Sharded and per-rank state, through the real commands and torch's own tools."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from any_data_runs import arguments, fired, warnings
from jobs.sharded_model import Model
from sharded_runs import JOB, assert_matches, in_order, newest, plain_loop, start, whole
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from harness import ROOT, Lab, read_lines, same_bits

pytestmark = pytest.mark.sharded

PHASES = ",".join(
    f"{fault}:1"
    for fault in (
        *("forward:kill:2", "backward:raise:3", "step:kill:4"),
        *("group:kill:12", "snapshot:kill:5", "restore:kill:1"),
    )
)


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path / "lab") as lab:
        yield lab


def seen(lab):
    return [line[4] for file in sorted(lab.path.glob("seen-*")) for line in read_lines(file)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixed", {"ranks": 3, "extras": "own+best"}),
        pytest.param("plain", {"ranks": 3}, marks=pytest.mark.slow),
        pytest.param("zero", {"ranks": 3}, marks=pytest.mark.slow),
        pytest.param("tensor+fsdp", {"ranks": 4, "model_parallel": 2}, marks=pytest.mark.slow),
    ],
)
def test_faults_in_every_phase_and_a_stop_leave_the_bits_of_a_clean_run(
    lab, tmp_path, kind, options
):
    options |= {"steps": 8, "microbatch": 8, "dropout": 0.2, "evaluate": 5, "retries": 9}
    with Lab(tmp_path / "calm") as calm:
        start(calm, kind, **options)
    for _ in range(2):
        output = start(lab, kind, fault=f"{PHASES},step:stop:6:1", **options)
    assert "exact)" in output and "completed" in output and not warnings(lab)
    assert len(fired(lab)) == 7 and len(lab.events("failure")) == 6
    ours, theirs = whole(newest(lab)), whole(newest(calm))
    assert all(same_bits(ours[key], theirs[key]) for key in ("state", "run_state"))
    assert lab.metrics() == calm.metrics()
    for rank in range(options["ranks"]):
        assert read_lines(lab.path / f"end-{rank}") == read_lines(calm.path / f"end-{rank}")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("fsdp", {"ranks": 3, "microbatch": 8, "weighted": True}),
        pytest.param("hybrid", {"ranks": 4, "microbatch": 4}, marks=pytest.mark.slow),
        ("tensor", {"ranks": 4, "model_parallel": 2, "microbatch": 8, "weighted": True}),
    ],
)
def test_any_split_gives_a_plain_loops_result_and_counts_no_sample_twice(lab, kind, options):
    start(lab, kind, epochs=1, drop_last=False, evaluate="epoch", slots=54, **options)
    batches = in_order(5)
    trained = plain_loop(batches, options.get("weighted", False))
    assert_matches(whole(newest(lab))["state"], *trained)
    assert read_lines(lab.path / "evaluated") == [list(range(27))] and not warnings(lab)
    numbers = sorted(number for batch in seen(lab) for number in batch if number < 200)
    assert numbers == sorted([*range(200)] * options.get("model_parallel", 1))
    assert lab.metrics()[-2]["numbers"] == 200.5  # What ranks made of borrowed batches is left out.


@pytest.mark.slow
def test_a_batch_sampler_whose_lists_do_not_go_round_gives_a_plain_loops_result(lab):
    start(
        lab, "fsdp", epochs=1, ranks=3, microbatches=4, drop_last=False, extras="buckets", length=31
    )
    lists = list(read_lines(lab.path / "lists")[0])
    batches = [[n for each in lists[at : at + 4] for n in each] for at in range(0, len(lists), 4)]
    assert_matches(whole(newest(lab))["state"], *plain_loop(batches))


def test_the_state_follows_the_job_through_other_ranks_and_other_kinds_of_sharding(lab):
    start(lab, "plain", steps=1, extras="own")
    assert newest(lab).suffix == ".pt" and whole(newest(lab))["tenure"]["format"] == 4
    lab.start(
        JOB, "--continue", *arguments("fsdp", steps=10**6, ranks=3, extras="own+best", evaluate=2)
    )
    for kind, ranks in (("fsdp", 2), ("zero", 3), ("zero", 2), ("hybrid", 4), ("fsdp", 1)):
        step = lab.until(lambda status: status["step"] > 2)["step"]
        more = arguments(kind, steps=10**6, extras="own+best", evaluate=2)[1:]
        lab.client.replace(ranks=ranks, args=more).wait(90)
        lab.until(lambda status, step=step: status["step"] > step + 1)
    lab.client.stop()
    lab.finish()
    steps = whole(newest(lab))["tenure"]["step"] + 2
    start(lab, "tensor", steps=steps, ranks=2, model_parallel=2, extras="best", evaluate=2)
    ended = whole(newest(lab))
    assert_matches(ended["state"], *plain_loop(in_order(steps)))
    best = plain_loop(in_order(2))[0].state_dict()
    torch.testing.assert_close(dict(ended["run_state"]["best"]), dict(best), rtol=0, atol=1e-6)
    assert "its state is dropped" not in lab.output and "did not come back" not in lab.output
    assert "ranks: 3 → 2; seen starts fresh" in lab.output


@pytest.mark.slow
def test_state_that_nothing_names_follows_the_job_through_other_ranks(lab):
    lab.start(JOB, *arguments("fsdp", steps=10**6, ranks=3, extras="unnamed"))
    for kind, ranks in (("fsdp", 2), ("zero", 2), ("zero", 3), ("plain", 2)):
        step = lab.until(lambda status: status["step"] > 2)["step"]
        more = arguments(kind, steps=10**6, extras="unnamed")[1:]
        lab.client.replace(ranks=ranks, args=more).wait(90)
        lab.until(lambda status, step=step: status["step"] > step + 1)
    lab.client.stop()
    lab.finish()
    steps = whole(newest(lab))["tenure"]["step"] + 2
    start(lab, "zero", steps=steps, ranks=3, extras="unnamed")
    assert_matches(whole(newest(lab))["state"], *plain_loop(in_order(steps)))
    numbers = [sum(batch) for batch in in_order(steps)]
    assert read_lines(lab.path / "end-0")[-1][0] > sum(numbers) / 4  # Its local count came back.


def test_torch_reads_our_checkpoints_and_saves_and_we_export_them(lab):
    start(lab, "fsdp", steps=4, ranks=3, extras="save+own+dcp", checkpoint_every=2)
    dcp_to_torch_save(newest(lab), lab.path / "theirs.pt")
    theirs = torch.load(lab.path / "theirs.pt", weights_only=True)
    said = lab.tenure("export", "ours.pt").stdout
    assert "exported step 4 to ours.pt, without the per-rank seen" in said
    ours = torch.load(lab.path / "ours.pt", weights_only=True)
    assert same_bits(theirs["state"]["model"], ours["state"]["model"])
    assert theirs["tenure"]["format"] == 4 and theirs["ranks"].keys() == {"0", "1", "2"}
    assert_matches(ours["state"], *plain_loop(in_order(4)))
    assert_matches(whole(lab.dir / "third.dcp")["state"], *plain_loop(in_order(3)))
    lab.tenure("export", "model.safetensors", "--step", 2, "--name", "model")
    (model := Model(0)).load_state_dict(safetensors.torch.load_file(lab.path / "model.safetensors"))
    assert same_bits(
        model.state_dict(), whole(min(lab.dir.glob("checkpoints/*")))["state"]["model"]
    )
    assert "only of 2, 4" in lab.tenure("export", "x.pt", "--step", 3, expect=2).stdout
    data = max(newest(lab).glob("__1_*"))
    data.write_bytes(data.read_bytes()[:-900])
    output = start(lab, "fsdp", steps=4, ranks=2, rate=0.04)
    assert "which is damaged" in output and "continuing from step 2" in output
    assert read_lines(lab.path / "end-0")[-1][1] == pytest.approx(0.04 * 0.9**4)
    start(lab, "fsdp", "--fresh", "--from", "theirs", "--from-step", 4, steps=6, ranks=2)
    assert_matches(whole(newest(lab))["state"], *plain_loop(in_order(6)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_folder_with_a_plain_optimizers_state_starts_a_run_under_zero(lab):
    model, optimizer, scheduler = plain_loop(in_order(2))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    dcp.save({k: v.state_dict() for k, v in state.items()}, checkpoint_id=lab.path / "theirs")
    start(lab, "zero", "--from", "theirs", "--from-step", 2, "--inline", steps=4)
    assert_matches(whole(newest(lab))["state"], *plain_loop(in_order(4)))


@pytest.mark.slow
def test_a_save_on_one_rank_alone_is_an_error_and_not_a_hang(lab):
    output = start(lab, "fsdp", steps=4, ranks=2, extras="save+alone", step_timeout=2, expect=1)
    assert "every rank must call run.save" in output


@pytest.mark.slow
def test_a_rank_that_hangs_while_the_others_gather_a_snapshot_is_blamed(lab):
    options = {"ranks": 3, "snapshot_every": 1, "step_timeout": 3}
    start(lab, "plain", steps=6, fault="snapshot:hang:5:1", **options)
    assert [(each["rank"], each["phase"]) for each in lab.events("failure")] == [(2, "snapshot")]
    counts = [read_lines(lab.path / f"end-{rank}")[-1][0] for rank in range(3)]
    assert sum(counts) == sum(map(sum, in_order(6)))


@pytest.mark.slow
def test_check_works_on_a_sharded_job(lab):
    said = lab.tenure("check", JOB, *arguments("fsdp", steps=9, ranks=2, extras="own")).stdout
    assert "ok: the same samples and the same state" in said


@pytest.mark.slow
def test_the_example_learns(lab):
    lab.tenure("start", ROOT / "examples" / "sharded_lm.py", "--steps", 8)
    first, *_, last = lab.metrics()
    assert last["held_out_loss"] < first["loss"] - 1 and not warnings(lab)
