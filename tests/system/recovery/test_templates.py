"""Imports that start a thread or touch the GPU cost as little as they can, and harm no run."""

import sysconfig
import textwrap

import pytest
from devices import driver_calls, lab_for

from harness import wait_for

cuda, sim = pytest.mark.cuda, pytest.mark.sim
NOTING = "import faults; faults.note('imports', __name__)\n"
SPOILING = {
    "cpu": """
        import threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    """,
    "cuda": """
        import ctypes, torch
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        TABLE = torch.ones(1, device="cuda")
    """,
}
LIBRARIES = {
    "optional/__init__": """
        from . import plain
        try:
            import spoiling
        except ImportError:
            spoiling = None
    """,
    "optional/plain": "",
    "later": "import spoiling",
    "sound/__init__": "\n".join(f"from . import part{n}" for n in range(20)),
    **{f"sound/part{n}": "" for n in range(20)},
}
IMPORTS = "import torch, optional, sound, faults, later\n"
CHECKS = "assert optional.spoiling and optional.plain; faults.note('imports', 'began')\n"
TRAINING = {
    "start": f"""
        {IMPORTS}
        import tenure

        def train(run):
            {CHECKS}
            for step in run.steps():
                faults.kill_once("kill")

        job = tenure.Job(train=train, data=torch.zeros(2), batch_size=1, steps=2, workers=1)
    """,
    "run": f"""
        {IMPORTS}
        {CHECKS}
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for step in range(2):
            faults.kill_once("kill")
            optimizer.step()
    """,
}


@pytest.mark.cold
@pytest.mark.parametrize(
    ("command", "device"),
    [
        ("start", "cpu"),
        pytest.param("run", "cpu", marks=pytest.mark.slow),
        pytest.param("run", "cuda", marks=cuda),
    ],
)
def test_a_template_leaves_out_only_what_spoils_forking_and_what_needs_that(
    tmp_path, command, device
):
    with lab_for(tmp_path, (device, 1)) as lab:
        installed = sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path / "user"})
        lab.env["PYTHONUSERBASE"] = str(tmp_path / "user")
        lab.env["PYTHONPATH"] += f":{installed}"
        for name, source in (LIBRARIES | {"spoiling": SPOILING[device]}).items():
            lab.write(NOTING + textwrap.dedent(source), f"{installed}/{name}.py")
        said = lab.tenure(command, lab.write(TRAINING[command])).stdout
        assert said.count("restarts will be slower") == 1
        assert [event["cause"] for event in lab.events("failure")] == ["killed by SIGKILL"]
        at_the_restart = (tmp_path / "imports").read_text().split("began")[1]
        assert set(at_the_restart.split()) == {"spoiling", "optional", "optional.plain", "later"}


def gpu_job(top="", data="pass", set_up="pass", options=""):
    """A job that trains until it is stopped. In each step it takes and frees 64 MiB of the GPU."""
    return f"""
import os, time
import faults, tenure, torch
{textwrap.dedent(top)}

def data():
    {data}
    return torch.zeros(8)

def train(run):
    {set_up}
    for step in run.steps():
        torch.empty(64 << 20, dtype=torch.uint8, device=run.device)
        torch.cuda.empty_cache()
        assert step.replayed or torch.cuda.get_per_process_memory_fraction() == 1
        time.sleep(0.02)

job = tenure.Job(train=train, data=data, batch_size=1, steps=10**6, workers=1, {options})
"""


QUESTIONS = (
    "torch.cuda.get_device_name(), torch.cuda.get_device_capability(0), "
    "torch.cuda.is_bf16_supported(), str(torch.cuda.get_device_properties('cuda').uuid)"
)
ASKING = f"""
    ANSWERS = {QUESTIONS}
    try:
        raise SystemExit(torch.cuda.get_device_name(99))
    except AssertionError:
        pass
"""
ON_GPU = """
    TABLE = torch.ones(8, device="cuda")
"""


def replace(lab, source, *options, expect=0):
    lab.write(source)
    return lab.tenure("replace", *options, expect=expect).stdout


def contexts(lab):
    return {pid for pid, call, _ in driver_calls(lab) if call == "context"}


@cuda
@pytest.mark.preloaded
def test_a_job_may_ask_about_the_gpu_anywhere_and_is_imported_alone_if_it_uses_it(tmp_path):
    agree = f"assert ANSWERS == ({QUESTIONS})"
    with lab_for(tmp_path, ("cuda", 1)) as lab:
        lab.start(lab.write(gpu_job(ASKING, agree, agree)))
        lab.until(lambda status: status["step"] > 1)
        assert "halts" not in lab.tenure("replace", "--data").stdout
        assert not lab.events("warning")
        if "SIM_HOST" in lab.env:
            assert contexts(lab).isdisjoint([*lab.pids("worker"), *lab.pids("template")])

        in_data = gpu_job(data="torch.ones(1, device='cuda')")
        assert "halts" in replace(lab, in_data, "--data")

        (old,) = lab.pids("consumer")
        alone = f"{ON_GPU}    assert not os.path.exists('/proc/{old}')"
        assert "halts" in replace(lab, gpu_job(alone, "assert TABLE.sum() == 8"), "--data")
        step = lab.client.status()["step"]
        assert "planted" in replace(
            lab, gpu_job(f"{ON_GPU}    raise ValueError('planted')"), expect=1
        )
        lab.until(lambda status: status["step"] > step + 1)
        assert not lab.events("failure")


@cuda
@sim
@pytest.mark.preloaded
def test_a_replacements_standby_cannot_take_the_memory_that_the_run_needs(tmp_path):
    def job(size_mib):
        take = f"weights = torch.empty({size_mib} << 20, dtype=torch.uint8, device=run.device)"
        return gpu_job(set_up=take, options="policy=tenure.Policy(standby='warm')")

    with lab_for(tmp_path, ("cuda", 1)) as lab:
        lab.env["SIM_GPU_MIB"] = "2048"
        lab.start(lab.write(job(2)))
        lab.until(lambda status: status["standby"] == "ready")
        replace(lab, job(4))  # Its standby takes over, and must then be free of its limit.
        lab.until(lambda status: status["standby"] == "ready")
        assert not lab.events("warning")
        # This fits beside the old code between its steps, and leaves it no room for one.
        replace(lab, job(1500))
        warning = lab.events("warning")[0]["message"]
        assert "no memory for a warm standby" in warning and "CUDA out of memory" in warning
        assert not lab.events("failure")


EXCLUSIVE_SCRIPT = """
    import os, signal, time
    import faults, torch

    if faults.exists("fired-kill"):
        assert not os.path.exists(f"/proc/{(faults.LAB / 'slow').read_text().strip()}")
    elif os.fork() == 0:
        # This fork is slow to go, since its parent leaves the process group and reaps it late.
        if (slow := os.fork()) == 0:
            signal.pause()
        os.setpgid(0, 0)
        faults.note("slow", slow)
        os.waitid(os.P_PID, slow, os.WEXITED | os.WNOWAIT)
        time.sleep(1)
        os._exit(0)
    weight = torch.ones(1, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    loader = torch.utils.data.DataLoader(range(4), num_workers=1)
    for number, batch in enumerate(loader):
        optimizer.step()
        if number == 2:
            faults.kill_once("kill")
"""


@cuda
@sim
@pytest.mark.preloaded
def test_a_gpu_that_admits_one_process_gets_no_standby_and_is_awaited_until_it_is_free(tmp_path):
    with lab_for(tmp_path, ("cuda", 1)) as lab:
        lab.env["SIM_EXCLUSIVE"] = "1"
        lab.start(lab.write(gpu_job(options="policy=tenure.Policy(standby='warm')")))
        (warning,) = wait_for(lambda: lab.events("warning"))
        assert "exclusive-process mode" in warning["message"]
        replace(lab, gpu_job(ASKING))
        assert "move that work into train" in replace(lab, gpu_job(ON_GPU), expect=1)
        step = lab.client.status()["step"]
        lab.until(lambda status: status["step"] > step + 1)
        lab.tenure("stop")
        lab.finish()
        assert not lab.events("failure", "standby_lost")

        lab.dir = tmp_path / "script"
        lab.tenure("run", lab.write(EXCLUSIVE_SCRIPT, "script.py"))
        assert [event["cause"] for event in lab.events("failure")] == ["killed by SIGKILL"]
