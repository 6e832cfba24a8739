"""The code of docs/jobs.md, taken from the page, trains as the scripts that it replaces do."""

import re
import shlex

import pytest
import torch
from plain_runs import run_script
from torch.nn.functional import cross_entropy

from harness import ROOT, Lab, same_bits

pytestmark = pytest.mark.preloaded
GUIDE = (ROOT / "docs" / "jobs.md").read_text()
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

# Appended to a job. Rank 0 dies once, after an update that no snapshot holds yet.
KILL = """
import itertools, os, pathlib, signal
from torch.optim.optimizer import register_optimizer_step_post_hook

def die_once(*_, updates=itertools.count(1), mark=pathlib.Path(os.environ["LAB"], "killed")):
    if next(updates) == 11 and os.environ.get("RANK", "0") == "0" and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_post_hook(die_once)
"""


def blocks(language, heading=None):
    """The code blocks of the page, or of one section with its subsections."""
    text = GUIDE.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else GUIDE
    return re.findall(rf"^```(?:{language})\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def listing(name):
    (source,) = (block for block in blocks("python|yaml") if block.startswith(f"# {name}\n"))
    return source


def sides(diff):
    """The text before a diff, and the text after it."""
    lines = diff.splitlines()
    return tuple("".join(f"{x[1:]}\n" for x in lines if x[:1] != other) for other in "+-")


def edited_job(*headings):
    source = listing("job.py")
    for heading in headings:
        for hunk in "@@\n".join(blocks("diff", heading)).split("@@\n"):
            old, new = sides(hunk)
            assert source.count(f"\n{old}") == 1, f"{heading}: this does not apply:\n{hunk}"
            source = source.replace(f"\n{old}", f"\n{new}")
    return source


def furnished(path):
    lab = Lab(path)
    lab.env |= OFFLINE
    for name in ("project.py", "conf/config.yaml"):
        lab.write(listing(name), name)
    return lab


@pytest.fixture
def lab(tmp_path):
    with furnished(tmp_path / "calm") as lab:
        yield lab


@pytest.fixture
def killed(tmp_path):
    with furnished(tmp_path / "killed") as lab:
        yield lab


def train(lab, source, *args, kills=0):
    lab.tenure("start", lab.write(source + KILL * kills), "--workers", 1, *args)
    assert lab.events("warning") == []
    assert [event["cause"] for event in lab.events("recovered")] == ["killed by SIGKILL"] * kills


def final(lab):
    return torch.load(lab.dir / "final.pt")["state"]


def plain_loop(lr, epochs):
    """The weights and the rate that all the diffs together should give, in float32."""
    project = {}
    exec(listing("project.py"), project)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = project["Net"]()
    points, (held_x, held_y) = project["Points"](), project["Points"](100, seed=1).tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8)
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    sampler = torch.utils.data.DistributedSampler(points, num_replicas=1, rank=0)
    norms = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for x, y in torch.utils.data.DataLoader(points, batch_size=32, sampler=sampler):
            cross_entropy(model(x), y).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25))
            optimizer.step()
            optimizer.zero_grad()
            warmup.step()
        decay.step()
        plateau.step(cross_entropy(model(held_x), held_y).item())
    rate = optimizer.param_groups[0]["lr"]
    assert max(norms) > 0.25, "nothing was clipped"
    assert rate < 0.75 * lr * 0.9**epochs, "there was no plateau"
    return model.state_dict(), rate


def test_the_ported_job_ends_with_the_weights_of_the_ddp_script(lab):
    run_script(lab, 2, lab.write(listing("before.py"), "before.py"))
    train(lab, edited_job("Comparing the two"))
    expected = torch.load(lab.path / "final.pt")
    torch.testing.assert_close(final(lab)["model"], expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_all_the_diffs_together_train_as_a_plain_loop_does_and_survive_a_kill(lab, killed):
    source = edited_job(
        "Comparing the two",
        "Gradient accumulation",
        "Schedulers",
        "Clipping",
        "Mixed precision",
        "Hydra",
    )
    command = shlex.split(*blocks("sh", "Hydra"))
    overrides = command[command.index("--") :]
    train(lab, source, *overrides)
    train(killed, source, *overrides, kills=1)
    state = final(lab)
    assert same_bits(final(killed), state)

    weights, rate = plain_loop(lr=0.5, epochs=6)
    torch.testing.assert_close(state["model"], weights, rtol=0, atol=5e-3)  # float16's rounding.
    assert state["optimizer"]["param_groups"][0]["lr"] == pytest.approx(rate)
    assert state["scaler"]["_growth_tracker"] == 48  # The scaler made every update.


@pytest.mark.slow
def test_the_ported_job_ends_with_the_weights_of_the_accelerate_script(lab):
    script, job = sides(*blocks("diff", "An Accelerate loop"))
    run_script(lab, 1, lab.write(script, "accelerated.py"))
    train(lab, job)
    expected = torch.load(lab.path / "final.pt")
    torch.testing.assert_close(final(lab)["model"], expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_lora_survives_a_kill_with_only_its_adapters_kept(lab, killed):
    from safetensors.torch import load_file

    train(lab, listing("lora.py"))
    train(killed, listing("lora.py"), kills=1)
    calm, rough = (load_file(x.dir / "adapter/adapter_model.safetensors") for x in (lab, killed))
    assert same_bits(rough, calm)
    assert all(tensor.any() for tensor in calm.values())  # Each `lora_B` begins as zeros.
    assert len(lab.checkpoint()["state"]["adapters"]) == len(calm) == 4
