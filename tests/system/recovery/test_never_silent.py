"""A restart gives the bits of a run with no fault, or says why it may not."""

import re

import pytest
import torch

from harness import JOBS, Lab, same_bits


def test_all_that_the_loop_changed_survives_kills_and_a_stop(tmp_path):
    with Lab(tmp_path / "clean") as clean, Lab(tmp_path / "rough") as rough:
        clean.start(JOBS / "changing.py")
        rough.tenure("start", JOBS / "changing.py", "--steps", 7, "--", 1, 4, 6)
        rough.tenure("start", JOBS / "changing.py", "--continue", "--", 8, 11)
        clean.finish()
        assert len(rough.events("recovered")) == 5 and rough.events("resumed")[0]["exact"]
        assert not rough.events("warning")
        saved, expected = rough.checkpoint(), clean.checkpoint()
        assert same_bits(saved["state"], expected["state"])
        assert saved["run_state"]["counts"].equal(expected["run_state"]["counts"])
        totals = rough.client.report().totals
        assert totals.losses_compared and not totals.losses_differing
    assert (rough.path / "steps.txt").read_text().split() == list(map(str, range(1, 14)))


def job(before="", within="", after="", top="", options=""):
    return f"""
        import sys, faults, torch, tenure
        KILL = "kill" in sys.argv
        {top}
        def train(run):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            scale = 1.0
            {before}
            run.keep(model=model, optimizer=optimizer)
            net = run.parallel(model) if "plain" not in sys.argv else model
            for step in run.steps():
                for x in step.microbatches():
                    step.backward(net(x).mean() * scale)
                if (step.number, run.rank) == (4, 0) and KILL and faults.first_time(4):
                    faults.inflict("kill")
                optimizer.step()
                optimizer.zero_grad()
                {within}
            {after}
        data = torch.ones(8, 1)
        job = tenure.Job(train=train, data=data, batch_size=2, steps=6, workers=1, {options})
    """


def warnings(lab):
    return [event["message"] for event in lab.events("warning")]


def test_a_replay_with_another_loss_is_named_and_counted(tmp_path):
    # A library's own global is out of the tracker's sight.
    doubling = "scale = sys.doubled = 2 * getattr(sys, 'doubled', 1)"
    source = job(within=doubling, options="ranks=2, policy=tenure.Policy(snapshot_every=1)")
    source = source.replace("* scale)", "* getattr(sys, 'doubled', 1))")
    with Lab(tmp_path) as lab:
        lab.tenure("start", lab.write(source), "--", "kill")
        first = next(text for text in warnings(lab) if "on rank 0" in text)
        before, now = map(float, re.search(r"step 4 .* was (\S+) .* is (\S+) now", first).groups())
        assert before == pytest.approx(8 * now)
        assert lab.client.report().totals.losses_differing >= 1
        assert "differed" in lab.tenure("report").stdout


def test_a_file_too_large_to_record_is_named_if_it_is_read_again_after_an_edit(tmp_path):
    top = "open('rate.txt').read(); POOL = __import__('multiprocessing.pool').pool.ThreadPool(1)"
    edit = "__import__('os').system('echo | tee -a rate.txt scale.txt small.txt')"
    with Lab(tmp_path) as lab:
        lab.write("1", "small.txt")
        for name in ("scale.txt", "rate.txt"):
            lab.write("1" + " " * (1 << 20), name)
        read = "scale = float(open('scale.txt').read()) * float(open('small.txt').read())"
        lab.tenure("start", lab.write(job(read, edit, top=top)), "--", "kill")
        changed = [
            text.partition(" has changed")[0] for text in warnings(lab) if "has changed" in text
        ]
    assert sorted(changed) == [str(tmp_path / "rate.txt"), str(tmp_path / "scale.txt")]


def test_the_last_finite_checkpoint_stays_also_after_another_start(tmp_path):
    mask = "model.register_buffer('mask', torch.tensor(-torch.inf))"
    spoil = "scale = float('nan') if step.number == 2 else 1"
    source = job(mask, spoil, options="policy=tenure.Policy(checkpoint_every=1)")
    with Lab(tmp_path) as lab:
        lab.tenure("start", lab.write(source))
        warned = "\n".join(warnings(lab))
        assert "the loss is nan in step 3" in warned
        assert "not finite at step 3 (model.weight and 1 more)" in warned
        lab.tenure("start", "job.py", "--steps", 9)
    steps = [int(path.stem[5:]) for path in sorted(lab.dir.glob("checkpoints/*"))]
    assert steps == [2, 7, 8, 9]
    assert torch.load(min(lab.dir.glob("checkpoints/*")))["state"]["model"]["weight"].isfinite()


@pytest.mark.parametrize(
    ("top", "value", "words"),
    [
        (
            "class Odd(Exception): __init__ = lambda self, a, b: None",
            "Odd(1, b=2)",
            "reading back Odd raised TypeError",
        ),
        (
            "",
            "globals().setdefault('Late', type('Late', (), {}))()",
            "job.Late, which another process cannot import",
        ),
    ],
    ids=["does not unpickle", "defined in train"],
)
def test_state_that_no_checkpoint_can_hold_ends_the_run_where_it_appears(
    tmp_path, top, value, words
):
    within = f"run.state['x'] = {value} if step.number >= 3 else 0"
    with Lab(tmp_path) as lab:
        source = job(within=within, top=top, options="policy=tenure.Policy(snapshot_every=1)")
        assert words in lab.tenure("start", lab.write(source), expect=1).stdout
        assert lab.checkpoint()["tenure"]["step"] == 2


@pytest.mark.slow
def test_training_outside_the_loop_is_warned_of_and_a_warm_up_is_not(tmp_path):
    source = job(
        "for _ in range(11): optimizer.step()",
        after="[optimizer.step() for _ in range(int(sys.argv[1]))]",
    )
    with Lab(tmp_path) as lab:
        assert (
            "unprotected" not in lab.tenure("start", lab.write(source), "--inline", "--", 3).stdout
        )
        assert lab.tenure("start", "job.py", "--fresh", "--", 50).stdout.count("unprotected") == 1


def test_checkpoints_that_cannot_be_read_are_never_lost(tmp_path):
    source = job(
        "run.state.setdefault('stats', Stats())",
        top="class Stats: pass",
        options="policy=tenure.Policy(checkpoint_every=2)",
    )
    with Lab(tmp_path) as lab:
        lab.tenure("start", lab.write(source))
        first, second, third = sorted(lab.dir.glob("checkpoints/*"))
        lab.write(source.replace("Stats", "Renamed"), "other/job.py")
        (line,) = lab.tenure("start", "other/job.py", expect=2).stdout.splitlines()
        assert str(third) in line and "'Stats'" in line
        whole = first.read_bytes()
        for path in (first, second, third):
            path.write_bytes(path.name.encode())
        assert "no checkpoint in" in lab.tenure("start", "job.py", expect=2).stdout
        first.write_bytes(whole)
        assert "continuing from step 2" in lab.tenure("start", "job.py").stdout
    kept = {path.read_bytes() for path in lab.dir.glob("unreadable/*")}
    assert kept == {second.name.encode(), third.name.encode()}


def test_workers_do_not_share_the_offset_of_a_file_opened_at_import(tmp_path):
    source = """
        import time, tenure

        class Rows:
            files = open("rows", "rb", 0), open("rows", "r+b", 0)

            def __getitem__(self, index):
                for file in self.files:
                    file.seek(index)
                time.sleep(0.005)
                return index, *(file.read(1)[0] for file in self.files)

        def train(run):
            for step in run.steps():
                for index, one, other in step.microbatches():
                    run.log(wrong=((one != index) | (other != index)).sum())

        job = tenure.Job(train=train, data=Rows(), batch_size=32, steps=8, workers=4)
    """
    with Lab(tmp_path) as lab:
        (lab.path / "rows").write_bytes(bytes(range(256)))
        lab.tenure("start", lab.write(source))
        assert [row["wrong"] for row in lab.metrics()] == [0] * 8
