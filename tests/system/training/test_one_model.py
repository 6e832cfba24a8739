"""The ranks train one model on the whole batch's mean, or else the job is told why not."""

import pytest
import torch

from harness import Lab, same_bits

JOB = """
    import sys, faults, torch, tenure

    def train(run):
        torch.manual_seed(0 if "alike" in sys.argv else run.rank)
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), {middle}, torch.nn.Linear(3, 1)).double()
        scale = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1, momentum=0.5)
        net = model
        {set_up}
        for step in run.steps():
            if (step.number, run.rank) == (3, 1) and "kill" in sys.argv and faults.first_time(3):
                faults.inflict("kill")
            for x in step.microbatches():
                loss = (scale * net(x) - 1).square().mean()
                {backward}
            {update}
        values = [each.detach() for each in (*model.parameters(), scale)]
        torch.save(values, faults.LAB / f"{{run.ranks}}-{{run.rank}}.pt")

    data = torch.linspace(-1, 1, 2 * {count}, dtype=torch.float64).view(-1, 2)
    job = tenure.Job(train=train, data=data, batch_size=8, epochs=2, workers=1)
"""
KEEP = "run.keep(model=model, optimizer=optimizer, scale=scale)"


def job(set_up=KEEP, backward="step.backward(loss)", count=17, middle="torch.nn.Tanh()", update=""):
    update = update or "optimizer.step(); optimizer.zero_grad()"
    return JOB.format(**locals())


def weights(lab, ranks, rank=0):
    return torch.load(lab.path / f"{ranks}-{rank}.pt")


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (job(), ("--microbatch", 3)),
        (job(set_up="", backward="step.backward(loss, weight=len(x))"), ("--microbatch", 3)),
        (job(set_up=f"{KEEP}; net = run.parallel(model)"), ()),
        (job(set_up=f"{KEEP}; run.parallel(model)"), ()),
        (job(backward="loss.backward()", count=16), ()),
    ],
    ids=["no run.parallel", "nothing kept", "a parameter beside DDP", "past DDP", "plain and even"],
)
def test_two_ranks_end_with_the_weights_of_one(tmp_path, source, options):
    with Lab(tmp_path) as lab:
        lab.tenure("start", lab.write(source), "--inline")
        lab.tenure("start", "job.py", "--fresh", "--ranks", 2, *options)
        assert same_bits(weights(lab, 2, 0), weights(lab, 2, 1))
        torch.testing.assert_close(weights(lab, 2), weights(lab, 1), rtol=1e-12, atol=1e-12)


def test_without_run_parallel_a_restart_is_exact_with_batch_norm_too(tmp_path):
    with Lab(tmp_path) as lab:
        lab.tenure(
            "start", lab.write(job(middle="torch.nn.BatchNorm1d(3)", count=16)), "--ranks", 2
        )
        calm = lab.checkpoint()["state"]
        lab.tenure("start", "job.py", "--fresh", "--ranks", 2, "--", "kill")
        assert lab.events("recovered") and not lab.events("warning")
        assert same_bits(lab.checkpoint()["state"], calm)


def test_what_is_kept_per_rank_stays_each_ranks_own(tmp_path):
    with Lab(tmp_path) as lab:
        source = job(set_up=KEEP.replace("keep", "keep_per_rank"))
        lab.tenure("start", lab.write(source), "--ranks", 2, "--", "alike")
        assert not same_bits(weights(lab, 2, 0), weights(lab, 2, 1))


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (
            job(backward="loss.backward()"),
            ("--microbatch", 4, "--inline"),
            "adds up the microbatches in step 1",
        ),
        (
            job(backward="step.backward(loss / 2); (scale**2).backward()"),
            ("--microbatch", 4, "--inline"),
            "adds up",
        ),
        (job(backward="loss.backward()", count=19), ("--ranks", 2), "unequal shares in step 3"),
        (job(set_up="del optimizer", update="pass"), ("--ranks", 2), "pass the model to run.keep"),
    ],
    ids=["microbatches", "beside step.backward", "a short step", "an unknown model"],
)
def test_a_gradient_that_would_be_wrong_is_an_error(tmp_path, source, options, words):
    with Lab(tmp_path) as lab:
        assert words in lab.tenure("start", lab.write(source), *options, expect=1).stdout


def test_a_plain_backward_that_is_right_is_left_alone(tmp_path):
    backward = (
        "x.requires_grad_(); net(x).sum().backward(inputs=[x]); step.backward(loss); "
        "(scale * torch.ones(2)).backward(torch.zeros(2))"
    )
    update = "(scale**2).backward(); optimizer.step(); optimizer.zero_grad()"
    with Lab(tmp_path) as lab:
        lab.tenure(
            "start", lab.write(job(backward=backward, update=update)), "--microbatch", 3, "--inline"
        )
        assert not lab.events("warning")
