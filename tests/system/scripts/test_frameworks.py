"""Trainer and Lightning scripts leave the plain run's bits, results and files, through kills."""

import pytest
from framework_runs import (
    EVERY_STEP,
    FAULTS,
    LIGHTNING,
    TRAINER,
    WITH_FRAMEWORKS,
    Framework,
    outcome,
)
from script_runs import assert_recovered, assert_same

from harness import JOBS, ROOT, Lab

pytestmark = WITH_FRAMEWORKS
slow, sharded = pytest.mark.slow, pytest.mark.sharded


def logged(lab, name):
    return {row["step"]: row[name] for row in lab.metrics() if name in row}


def survive(lab, framework, more, ranks=None):
    """Returns the plain run's outcome, which the run in the lab has too."""
    plain = framework.plain_outcome(lab.path.parent, ranks, more)
    framework.run(lab, ranks, f"{more} --kills", *EVERY_STEP)
    assert_recovered(lab, *FAULTS)
    assert not lab.events("warning")
    assert_same(outcome(lab), plain)
    return plain


def test_a_trainer_is_killed_in_a_step_an_evaluation_a_save_and_after_its_loop(tmp_path):
    with Lab(tmp_path / "killed") as lab:
        told = survive(lab, TRAINER, "--dataloader_num_workers 1 --eval_on_start")["told.json"]
        for name in ("learning_rate", "eval_loss"):
            theirs = {row["step"]: row[name] for row in told["logs"] if name in row and row["step"]}
            assert theirs and theirs.items() <= logged(lab, name).items()
        status = lab.client.status()
        assert status["step"] == status["total_steps"] == told["steps"][0]
        assert lab.client.report().totals.evaluations


def test_lightning_is_killed_likewise_and_stops_early_where_the_plain_script_does(tmp_path):
    with Lab(tmp_path / "killed") as lab:
        told = survive(lab, LIGHTNING, "--workers 1 --epochs 9 --patience 2")["told.json"]
        assert list(logged(lab, "loss_step")) == list(range(1, told["steps"] + 1))
        assert list(logged(lab, "val_loss")) == list(range(5, told["steps"] + 1, 5))
        assert told["steps"] < 45
        assert lab.client.report().totals.evaluations


@slow
@pytest.mark.parametrize(
    ("ranks", "more"), [(None, "--manual --stream"), pytest.param(2, "--sharded", marks=sharded)]
)
def test_other_kinds_of_lightning_training_survive_too(tmp_path, ranks, more):
    with Lab(tmp_path / "killed") as lab:
        survive(lab, LIGHTNING, more, ranks)


@slow
@pytest.mark.parametrize(
    ("kind", "ranks", "steps"),
    [
        ("sft", None, 8),
        ("streamed", None, 8),
        pytest.param("fsdp", 2, 8, marks=sharded),
        ("tuned_twice", None, 11),
        ("with_cli", None, 8),
        ("with_fabric", None, 10),
    ],
)
def test_the_frameworks_companions_survive_a_kill(tmp_path, kind, ranks, steps):
    script = Framework(JOBS / "library_scripts.py", kind)
    plain = script.plain_outcome(tmp_path, ranks)
    with Lab(tmp_path / "killed") as lab:
        script.run(lab, ranks, "", "--policy", "snapshot_every=2")
        assert_recovered(lab, "step")
        assert not lab.events("warning")
        assert_same(outcome(lab), plain)
        assert list(logged(lab, "loss")) == list(range(1, steps + 1))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("make(auto_find_batch_size=True).train()", "set per_device_train_batch_size instead"),
        ("make().hyperparameter_search()", "one `tenure run` for each trial"),
    ],
)
def test_a_search_is_refused_even_if_the_script_catches_errors(tmp_path, call, reason):
    source = f"""
        import torch, transformers

        def make(**options):
            arguments = transformers.TrainingArguments("out", use_cpu=True, **options)
            return transformers.Trainer(torch.nn.Linear(2, 1), arguments)

        try:
            {call}
        except Exception:
            pass
    """
    with Lab(tmp_path) as lab:
        assert reason in lab.tenure("run", lab.write(source), expect=2).stdout


@slow
def test_the_trainer_example_lowers_a_pretrained_models_loss(tmp_path):
    with Lab(tmp_path) as lab:
        arguments = ["--output_dir", "out", "--max_steps", "12", "--block_size", "32"]
        lab.tenure("run", ROOT / "examples" / "trainer_lora.py", "--", *arguments)
        losses = list(logged(lab, "eval_loss").values())
        assert losses[-1] < losses[0]
        assert (lab.path / "out" / "adapter_model.safetensors").exists()
        assert not lab.events("warning")


@slow
def test_the_lightning_example_learns(tmp_path):
    with Lab(tmp_path) as lab:
        said = lab.tenure("run", ROOT / "examples" / "lightning_digits.py").stdout
        assert max(logged(lab, "accuracy").values()) > 0.95
        assert "the best accuracy is" in said
        assert not lab.events("warning")


WIDENING = """
    import csv, torch
    from lightning.fabric.loggers import CSVLogger
    import faults

    def write_header(table, write=csv.DictWriter.writeheader):
        if "late" in table.fieldnames:
            faults.kill_once("rewrite")
        write(table)

    csv.DictWriter.writeheader = write_header
    logger = CSVLogger("out", name="", version="", flush_logs_every_n_steps=1)
    optimizer = torch.optim.SGD([weight := torch.zeros((), requires_grad=True)], 1)
    for step in range(4):
        weight.backward()
        optimizer.step()
        logger.log_metrics({"late" if step == 2 else "early": weight.item()}, step)
"""


@slow
def test_a_kill_while_lightning_adds_a_column_to_its_table_loses_no_row(tmp_path):
    with Lab(tmp_path) as lab:
        lab.tenure("run", lab.write(WIDENING, "widening.py"), *EVERY_STEP)
        assert_recovered(lab, "rewrite")
        rows = ["early,late,step", "-1.0,,0", "-3.0,,1", ",-6.0,2", "-10.0,,3"]
        assert (lab.path / "out" / "metrics.csv").read_text().split() == rows
        assert [file.name for file in (lab.path / "out").iterdir()] == ["metrics.csv"]
