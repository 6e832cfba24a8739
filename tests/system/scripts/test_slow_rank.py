"""The status and the dashboard name a script's slow rank, for which DDP hides the others' wait."""

from script_runs import WITH_ENGINE

from harness import Lab

pytestmark = WITH_ENGINE

SCRIPT = """
    import itertools, time
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in itertools.count():
        loss = model(torch.ones(2, 4)).square().mean()
        time.sleep(0.05 * dist.get_rank())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_the_slow_rank_is_named_in_words_for_a_script(tmp_path):
    with Lab(tmp_path) as lab:
        lab.start("--ranks", 2, lab.write(SCRIPT, "train.py"), command="run")
        status = lab.until(lambda status: status.get("slow_rank"))
        assert status["slow_rank"]["rank"] == 1
        assert status["bottleneck"].startswith("rank 1 is steadily slower")
        frame = lab.tenure("top", "--once").stdout
        assert "rank 1 is steadily slower" in frame and "steps/s" in frame
        for word in ("sample", "epoch", "ledger", "worker", "slot", "lease", "microbatch"):
            assert word not in frame.replace(str(tmp_path), "").lower()
