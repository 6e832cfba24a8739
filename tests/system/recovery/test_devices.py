"""What a loop keeps on its GPUs comes back: tensors, generators, streams, events and graphs."""

import pytest
from devices import driver_calls, lab_for
from plain_runs import run_script
from script_runs import assert_recovered, assert_same, outcome, supervise

from harness import JOBS, same_bits

pytestmark = [pytest.mark.cuda, pytest.mark.preloaded]
ONE_RANK = "cuda", 1

SPREAD = """
    import os, sys
    import faults, torch
    from torch.nn.functional import dropout

    first, second = (torch.device("cuda", int(each)) for each in sys.argv[1:])

    class Prefetcher:
        def __init__(self, rows):
            self.rows, self.stream = iter(rows), torch.cuda.Stream(first)
            self.load()

        def load(self):
            with torch.cuda.stream(self.stream):
                self.ahead = next(self.rows).pin_memory().to(first, non_blocking=True)
            self.ready = self.stream.record_event(torch.cuda.Event(enable_timing=True))

        def take(self):
            torch.cuda.current_stream(first).wait_event(self.ready)
            batch, before = self.ahead, self.ready
            batch.record_stream(torch.cuda.current_stream(first))
            self.load()
            self.ready.synchronize()
            assert before.elapsed_time(self.ready) >= 0
            self.load()
            return batch

    torch.manual_seed(0)
    low, high = torch.nn.Linear(4, 8).to(first), torch.nn.Linear(8, 1).to(second)
    optimizer = torch.optim.Adam([*low.parameters(), *high.parameters()], 0.01)
    scaler = torch.amp.GradScaler(init_scale=4.0, growth_interval=2)
    table, seen = torch.randn(1 << 15, device=second), []
    for epoch in range(2):
        torch.cuda.set_device(first)
        batches = Prefetcher(torch.randn(9, 2, 4))
        noise = torch.Generator(second).manual_seed(epoch)
        offloaded, side = torch.zeros(1, 8).pin_memory(), torch.cuda.Stream(second)
        torch.cuda.synchronize(second)
        with torch.cuda.stream(side) if epoch else side:
            for at in range(3):
                side.synchronize()
                seen.append([offloaded.clone(), offloaded.is_pinned(), str(noise.device)])
                seen.append([torch.cuda.current_device(), torch.cuda.current_stream() == side])
                seen.append([scaler.get_scale(), torch.backends.cuda.matmul.allow_tf32])
                hidden = dropout(dropout(low(batches.take())).to(second))
                loss = high(hidden + torch.rand(8, device=second, generator=noise)).square().mean()
                scaler.scale(loss * table[at]).backward()
                if at == 2:
                    faults.kill_once(epoch)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                table.data.neg_()
                torch.backends.cuda.matmul.allow_tf32 = at == 1
                offloaded.copy_(high.weight.detach(), non_blocking=True)
        seen.append([torch.cuda.current_stream(second) == torch.cuda.default_stream(second)])
        torch.cuda.synchronize(second)
    os.makedirs("out", exist_ok=True)
    torch.save([seen, low.weight.cpu(), high.weight.cpu()], "out/end.pt")
"""

GRAPHED = """
    import os, sys
    import faults, torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, capturable=True)
    static = torch.ones(2, 4, device="cuda")

    def update():
        for _ in range(1):
            model(static).square().mean().backward()
            optimizer.step()

    def capture():
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            update()
        return graph

    graph = None
    if sys.argv[1] == "before":
        update()
        graph = capture()
    for step in range(6):
        static.copy_(torch.randn(2, 4))
        if step == 4:
            faults.kill_once("replaying")
        if graph is None and step > 1:
            graph = capture()
        if graph is None:
            optimizer.zero_grad()
            update()
        else:
            graph.replay()
    os.makedirs("out", exist_ok=True)
    torch.save(model[0].weight.cpu(), "out/end.pt")
"""

ON_THE_SECOND = """
    import faults, torch

    model = torch.nn.Linear(200, 200, device=1)
    table = torch.ones(200, 200, device=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step in range(4):
        model(table).mean().backward()
        if step == 2:
            faults.kill_once("third")
        optimizer.step()
"""
EACH_STEP = "--policy", "snapshot_every=1"


def plainly(path, source, *args, gpus=1):
    with lab_for(path / "plain", ONE_RANK, gpus) as lab:
        lab.env["NO_FAULTS"] = "1"
        run_script(lab, 1, lab.write(source, "script.py"), *args)
        return outcome(lab)


def test_a_job_on_two_gpus_has_the_same_bits_after_a_kill_and_from_a_checkpoint(tmp_path):
    with lab_for(tmp_path / "calm", ONE_RANK, gpus=2) as lab:
        lab.tenure("start", JOBS / "two_gpus.py", "--ranks", 1)
        expected = lab.checkpoint()
    with lab_for(tmp_path / "killed", ONE_RANK, gpus=2) as lab:
        for steps in (5, 8):
            lab.tenure("start", JOBS / "two_gpus.py", "--ranks", 1, "--steps", steps, "--", 3)
        assert_recovered(lab, "3")
        for entry in ("state", "run_state"):
            assert same_bits(lab.checkpoint()[entry], expected[entry])


def test_a_script_on_two_gpus_keeps_its_streams_events_generators_and_switches(tmp_path):
    expected = plainly(tmp_path, SPREAD, 0, 1, gpus=2)
    with lab_for(tmp_path / "killed", ONE_RANK, gpus=2) as lab:
        script = lab.write(SPREAD, "script.py")
        for steps in (4, 99):
            output = supervise(lab, script, 0, 1, ranks=1, options=("--steps", steps, *EACH_STEP))
            assert "not exact" not in output
        assert_recovered(lab, "0", "1")
        assert_same(outcome(lab), expected)


@pytest.mark.sim
def test_no_context_is_made_on_a_gpu_that_a_script_does_not_use(tmp_path):
    with lab_for(tmp_path, ONE_RANK, gpus=2) as lab:
        supervise(lab, lab.write(ON_THE_SECOND, "script.py"), ranks=1, options=EACH_STEP)
        assert_recovered(lab, "third")
        assert {gpu for _, call, gpu in driver_calls(lab) if call == "context"} == {1}


def test_a_graph_from_before_the_loop_trains_on_and_each_replay_is_a_step(tmp_path):
    expected = plainly(tmp_path, GRAPHED, "before")
    with lab_for(tmp_path / "killed", ONE_RANK) as lab:
        supervise(lab, lab.write(GRAPHED, "script.py"), "before", options=EACH_STEP)
        assert_recovered(lab, "replaying")
        assert_same(outcome(lab), expected)
        assert [row["step"] for row in lab.metrics() if "loss" in row] == [*range(1, 8)]


def test_a_restart_is_refused_for_a_graph_that_the_loop_captured_unless_that_is_ignored(tmp_path):
    expected = plainly(tmp_path, GRAPHED, "within")
    with lab_for(tmp_path / "killed", ONE_RANK) as lab:
        script = lab.write(GRAPHED, "script.py")
        output = supervise(lab, script, "within", options=EACH_STEP, expect=None)
        assert "a restart would be refused" in output and not (lab.path / "out").exists()
        assert output.count("graph is a CUDA graph that the loop captured") > 1
        path = output.split("--ignore '")[1].split("'")[0]
        supervise(lab, script, "within", options=("--ignore", path, *EACH_STEP))
        assert_same(outcome(lab), expected)


def test_a_job_may_capture_its_update_after_a_snapshot_but_not_a_loss_that_has_a_limit(tmp_path):
    with lab_for(tmp_path / "free", ONE_RANK) as lab:
        lab.tenure("start", JOBS / "graphed.py")
        assert not lab.events("failure", "snapshot_dropped")
    with lab_for(tmp_path / "limited", ONE_RANK) as lab:
        ended = lab.tenure("start", JOBS / "graphed.py", "--policy", "loss_limit=99", expect=None)
        assert ended.returncode and "call step.backward outside the capture" in ended.stdout


TUNED = """
    import torch, tenure

    def train(run):
        torch.backends.cudnn.benchmark = True
        model = torch.nn.Linear(4, 1).to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in run.steps():
            for x in step.microbatches():
                step.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()

    job = tenure.Job(train=train, data=torch.ones(16, 4), batch_size=4, steps=4, workers=1)
"""


def test_steps_that_ran_on_a_gpu_are_replayed_only_on_one(tmp_path):
    with lab_for(tmp_path, ONE_RANK) as lab:
        lab.tenure("start", lab.write(TUNED), "--policy", "checkpoint_every=2")
        gpus, lab.env["CUDA_VISIBLE_DEVICES"] = lab.env["CUDA_VISIBLE_DEVICES"], ""
        assert "they ran on a GPU" in lab.tenure("rewind", 3, expect=2).stdout
        lab.env["CUDA_VISIBLE_DEVICES"] = gpus
        lab.tenure("rewind", 3)
        assert lab.checkpoint()["tenure"]["step"] == 3
        assert any("cudnn.benchmark" in each["message"] for each in lab.events("notice"))
