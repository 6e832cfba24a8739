"""Trainer and Lightning scripts on GPUs leave the plain run's bits and files, through kills.

A script with a loop of its own, pinned batches and a gradient scaler is in the soak's tests.
"""

import re

import attrs
import pytest
from devices import lab_for, on_cuda
from framework_runs import EVERY_STEP, FAULTS, LIGHTNING, TRAINER, outcome
from plain_runs import run_script
from script_runs import assert_recovered, assert_same

# The Trainer's own module is left out, since it imports bitsandbytes, which starts CUDA.
pytestmark = pytest.mark.preloaded(
    "lightning", "torch.utils.tensorboard", "transformers.models.gpt2.modeling_gpt2"
)
slow = pytest.mark.slow

GPU_TRAINER = attrs.evolve(TRAINER, arguments=TRAINER.arguments.replace("--use_cpu", "--fp16"))


def survive(tmp_path, place, framework, more):
    ranks = place[1]
    with lab_for(tmp_path / "plain", place) as plain, lab_for(tmp_path / "killed", place) as lab:
        plain.env["NO_FAULTS"] = "1"
        run_script(plain, ranks, framework.script, *framework.command(more))
        framework.run(lab, ranks if ranks > 1 else None, f"{more} --kills", *EVERY_STEP)
        assert_recovered(lab, *FAULTS)
        assert not lab.events("warning")
        assert_same(found := outcome(lab), outcome(plain))
    return found


@pytest.mark.parametrize("place", [on_cuda(1), on_cuda(2, slow)])
def test_a_trainer_in_float16_survives_its_kills(tmp_path, place):
    found = survive(tmp_path, place, GPU_TRAINER, "--dataloader_num_workers 1")
    assert any(name.endswith("scaler.pt") for name in found)


@pytest.mark.parametrize("place", [on_cuda(1, slow), on_cuda(2)])
def test_lightning_survives_its_kills(tmp_path, place, driver_faults):
    found = survive(tmp_path, place, LIGHTNING, "--workers 1")
    assert found["csv/version_0/checkpoints/last.ckpt"]["state_dict"]["net.0.weight"].is_cuda
    # Lightning has DDP share the weights on a side stream, which its first passes do not wait for.
    assert all(re.search(r"aten::(add)?mm .* reads", line) for line in driver_faults().splitlines())
