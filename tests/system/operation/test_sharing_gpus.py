"""Two runs on one machine do not take each other's GPUs unasked."""

import contextlib

import pytest
from devices import lab_for
from forkserver import start_up_variables

from harness import Lab, wait_for

JOB = """
    import time
    import torch
    import tenure

    def data():
        return torch.utils.data.TensorDataset(torch.ones(8, 1))

    def train(run):
        model = torch.nn.Linear(1, 1).to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in run.steps():
            for (batch,) in step.microbatches():
                step.backward(model(batch).mean())
            optimizer.step()
            time.sleep(0.05)

    job = tenure.Job(train=train, data=data, batch_size=2, steps=10**6, workers=1)
"""
SCRIPT = """
    import time
    import torch

    weight = torch.nn.Parameter(torch.ones(1, device="cuda"))
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for step in range(10**6):
        weight.sum().backward()
        optimizer.step()
        time.sleep(0.05)
"""


def gpus_in_use(lab):
    """The GPUs that the run holds, and those on which its consumer really is."""
    status = lab.until(lambda now: any(gpu["consumers"] for gpu in now["gpus"]))
    return status["held_gpus"], [gpu["index"] for gpu in status["gpus"] if gpu["consumers"]]


@pytest.mark.cuda
@pytest.mark.preloaded
def test_a_second_run_is_refused_a_held_gpu_and_takes_the_one_that_it_names(tmp_path):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(lab_for(tmp_path, ("cuda", 1), gpus=2))
        del first.env["CUDA_VISIBLE_DEVICES"]
        first.env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        second = stack.enter_context(Lab(tmp_path / "second", "second"))
        second.env = first.env | {"LAB_MARK": second.env["LAB_MARK"]}
        first._start_up_variables = second._start_up_variables = start_up_variables(first.env)
        script = second.write(SCRIPT, "train.py")

        first.start(first.write(JOB))
        assert gpus_in_use(first) == ([0], [0])
        refusal = second.tenure("run", script, expect=2).stdout
        assert "GPU 0 is held by the run run." in refusal and "add `--gpus 1`" in refusal
        assert "there is no GPU 99" in second.tenure("run", script, "--gpus", 99, expect=2).stdout
        second.start(script, "--gpus", 1, command="run")
        assert gpus_in_use(second) == ([1], [1])
        assert "held by the run second" in first.tenure("replace", "--ranks", 2, expect=1).stdout

        second.tenure("stop")
        first.tenure("pause")
        second.start(script, command="run")
        assert gpus_in_use(second) == ([0], [0])
        assert "held by the run second" in first.tenure("resume", expect=1).stdout
        second.process.kill()
        wait_for(lambda: not second.processes())
        first.tenure("resume")
        assert first.client.status()["held_gpus"] == [0]

        second.start(script, "--gpus", 0, command="run")
        assert gpus_in_use(second) == ([0], [0])
        assert [event["gpus"] for event in second.events("gpus_shared")] == [[0]]
