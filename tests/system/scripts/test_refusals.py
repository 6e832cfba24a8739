"""What cannot be supervised is named, and nothing trains unprotected."""

import pytest
from script_runs import WITH_FRAMEWORKS

from harness import JOBS, Lab

pytestmark = WITH_FRAMEWORKS
slow = pytest.mark.slow
TRAINER = """
import torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}

def make(**options):
    options = {"max_steps": 2, "use_cpu": True, **options}
    arguments = transformers.TrainingArguments("out", **options)
    data = [{"x": torch.ones(2)}] * 32
    return transformers.Trainer(model_init=lambda: Model(2, 1), args=arguments, train_dataset=data)
"""
LIGHTNING = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.lr = torch.nn.Linear(2, 1), 0.1
    def training_step(self, x):
        return self.net(x).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

def make(**options):
    return lightning.Trainer(max_steps=2, **options)

data = torch.utils.data.DataLoader(torch.ones(32, 2), 4)
"""
OWN_LOOP = """
import torch
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
for _ in range(100):
    optimizer.step()
"""
CASES = {
    "no call": ("print('hello')", "ended without calling"),
    "own loop": (OWN_LOOP, "outside transformers' Trainer.train()"),
    "a job": ((JOBS / "released.py").read_text(), "goes with `tenure start`"),
    "deepspeed": (TRAINER + "make(deepspeed={'zero_optimization': {}}).train()", "DeepSpeed", slow),
    "search": (TRAINER + "make().hyperparameter_search()", "hyperparameter search", slow),
    "resume": (TRAINER + "make().train('elsewhere')", "resumes from elsewhere", slow),
    "misfit": (
        TRAINER + "del transformers.Trainer._run_epoch\nmake().train()",
        "does not fit transformers",
        slow,
    ),
    "caught": (
        TRAINER + "try: make(auto_find_batch_size=True).train()\nexcept Exception: pass",
        "auto_find_batch_size",
        slow,
    ),
    "lightning deepspeed": (LIGHTNING + "make(strategy='deepspeed')", "DeepSpeed", slow),
    "lightning search": (
        LIGHTNING + "lightning.pytorch.tuner.Tuner(make()).lr_find(Model(), data)",
        "hyperparameter search",
        slow,
    ),
    "lightning misfit": (
        LIGHTNING + "del lightning.pytorch.loops._FitLoop.setup_data\nmake().fit(Model(), data)",
        "does not fit lightning.pytorch",
        slow,
    ),
}


@pytest.mark.parametrize(
    ("source", "reason"), [pytest.param(*c[:2], marks=c[2:], id=name) for name, c in CASES.items()]
)
def test_it_is_refused_before_any_step(tmp_path, source, reason):
    with Lab(tmp_path) as lab:
        assert reason in lab.tenure("run", lab.write(source), expect=2).stdout
        assert not lab.events("started")


@slow
@pytest.mark.parametrize(
    "source",
    [TRAINER + "trainer.train()", LIGHTNING + "trainer.fit(Model(), data)"],
    ids=["trainer", "lightning"],
)
def test_a_second_training_is_foretold_and_then_refused(tmp_path, source):
    head, _, call = source.rpartition("\n")
    with Lab(tmp_path) as lab:
        script = lab.write(f"{head}\ntrainer = make()\n{call}\n{call}\nopen('after', 'w')")
        said = lab.tenure("run", script, expect=1).stdout
        assert 0 < said.index("train more than once") < said.index("a second time")
        assert lab.checkpoint()["tenure"]["step"] == 2
        assert not (lab.path / "after").exists()


@slow
def test_a_batch_size_that_depends_on_the_ranks_is_refused(tmp_path):
    call = "import os\nmake(per_device_train_batch_size=8 // int(os.environ['WORLD_SIZE'])).train()"
    with Lab(tmp_path) as lab:
        said = lab.tenure("run", lab.write(TRAINER + call), "--ranks", 2, expect=2).stdout
        assert "independent of the number of ranks" in said


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("start",), "goes with `tenure run`"),
        (("run", "--microbatch", 2), "leave out --microbatch"),
        (("run", "--policy", "retry=2"), "one of retries"),
        (("run", "--policy", "retries=many"), "whole number"),
    ],
)
def test_a_wrong_command_is_named(tmp_path, arguments, reason):
    with Lab(tmp_path) as lab:
        assert reason in lab.tenure(*arguments, JOBS / "trainer_script.py", expect=2).stdout
