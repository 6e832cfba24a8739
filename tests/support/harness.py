"""Runs the real `tenure` command in real processes, for the system tests.

A test makes a `Lab`, starts a job from `jobs/` in it, and reads what the run and the job wrote.
"""

import contextlib
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import psutil
from forkserver import ForkedCommand, start_up_variables

import tenure

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests" / "support" / "jobs"
LIMITS = {"silence_s": 5, "warm_after_s": 3600}


def wait_for(condition, timeout=90):
    """Polls until the condition returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never held")
        time.sleep(0.02)
    return result


def gone(pid):
    """Whether the process has ended, even if nobody has reaped it yet."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_lines(path):
    """Parses the complete lines of a JSON-lines file, which may be missing or still growing."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def same_bits(left, right):
    """Whether two trees of tensors and plain values are exactly equal."""
    import numpy as np
    import torch

    if isinstance(left, torch.Tensor):
        return left.dtype == right.dtype and torch.equal(left, right)
    if isinstance(left, np.ndarray):
        return left.dtype == right.dtype and np.array_equal(left, right)
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(same_bits(left[k], right[k]) for k in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(same_bits, left, right))
    if type(left).__eq__ is object.__eq__ and hasattr(left, "__dict__") and not callable(left):
        return type(left) is type(right) and same_bits(vars(left), vars(right))
    return left == right


def decoded(saved):
    """A checkpoint's contents, with the markers in its state replaced by the values they stand for.

    Two markers can be equal while their values differ, so comparing them would prove nothing.
    """
    from tenure.state.encoding import decode_branch

    contents = dict(saved)
    for name in saved.keys() & {"state", "run_state"}:
        try:
            contents[name] = decode_branch(saved[name], saved)
        except Exception:  # A class of the job's cannot be imported here, so compare its pickle.
            contents[name] = saved[name] | {"linked": saved["linked"]}
    return contents


@functools.cache
def _temporary_root():
    """A folder that lasts until the tests end."""
    return tempfile.TemporaryDirectory(prefix="lab-", dir="/tmp", ignore_cleanup_errors=True)


def _temporary_folder(path):
    """The temporary folder of the lab at this path. Its own path is short, however long that is.

    A DataLoader's workers make sockets in it, and the path of a socket has at most 107 bytes.
    """
    folder = Path(_temporary_root().name, hashlib.sha256(bytes(path)).hexdigest()[:12])
    folder.mkdir(exist_ok=True)
    return str(folder)


class Lab:
    """A scratch folder with one run folder in it. As a context, it ends what it has started.

    Jobs find the scratch folder in `$LAB`, and can import the modules in `tests/support/jobs`.
    """

    preloads = None
    """None for cold starts. Otherwise commands are forked (see `forkserver`), with these modules
    imported beside torch. `conftest.py` sets it for each test, and a test may for one lab."""

    def __init__(self, path, run_dir="run"):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.dir = self.path / run_dir
        self.process = None
        self.launcher = []
        self._mark = uuid.uuid4().hex
        self.env = {
            **os.environ,
            "LAB": str(self.path),
            "LAB_MARK": self._mark,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")])),
            "TMPDIR": _temporary_folder(self.path),  # So that commands see no other test's runs.
            "TENURE_SECRET": "made up for the tests",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "TENURE_LIMITS": json.dumps(LIMITS),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_DATASETS_CACHE": str(self.path / "hf"),
            "PYTHONDONTWRITEBYTECODE": "",  # Or every command would compile Tenure again.
        }
        self.preloads = Lab.preloads
        self._start_up_variables = start_up_variables(self.env)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self.process:
            self.process.wait()
            print(self.output)

    def show_gpus(self, count):
        """Lets the commands see this many GPUs. On the stand-in driver no other lab shares them."""
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = mask.split(",") if mask else map(str, range(count))
        self.env["CUDA_VISIBLE_DEVICES"] = ",".join(list(names)[:count])
        self.env["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        self.env["SIM_HOST"] = str(self.path / "sim")
        self._start_up_variables = start_up_variables(self.env)

    def write(self, source, name="job.py"):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def argv(self, command, *args):
        head = [sys.executable, "-m", "tenure", command, "--run-dir", str(self.dir)]
        return [*head, *map(str, args)]

    def tenure(self, command, *args, expect=0, **options):
        """Runs a command to its end. Its standard error is in `stdout` too."""
        return self._complete(self.argv(command, *args), expect, **options)

    def type_in(self, block):
        """Runs each line of a shell block from the manual, and returns all that they print.

        A line that begins with `tenure` may be forked, so it can use only the shell's quotes and
        comments. Any other line goes to bash.
        """
        printed = ""
        for line in filter(str.strip, block.replace("\\\n", "").splitlines()):
            if line.startswith("tenure "):
                argv = [sys.executable, "-m", *shlex.split(line, comments=True)]
                printed += self._complete(argv, expect=0).stdout
                continue
            env = self.env | {"PATH": f"{Path(sys.executable).parent}:{self.env['PATH']}"}
            options = {"cwd": self.path, "env": env, "capture_output": True, "text": True}
            done = subprocess.run(["bash", "-c", line], **options)
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
            printed += done.stdout
        return printed

    def _complete(self, argv, expect, **options):
        with tempfile.TemporaryFile("a+") as output:
            try:
                status = self._run(argv, output, **options)
            except BaseException:  # The command's time is up, or the test's.
                output.seek(0)
                print(f"`tenure {argv[3]}` has not ended. Its output so far:\n{output.read()}")
                raise
            output.seek(0)
            result = subprocess.CompletedProcess(argv, status, output.read())
        assert expect in (None, result.returncode), result.stdout
        return result

    def start(self, *args, command="start", **options):
        """Begins `tenure start`, in a process group of its own."""
        argv = self.argv(command, *args)
        with open(self.path / "output", "w") as output:
            if self._can_fork() and not options and not self.launcher:
                self.process = self._fork(argv, output)
            else:
                self.process = subprocess.Popen(
                    [*self.launcher, *argv],
                    cwd=self.path,
                    env=self.env,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    **options,
                )
        return self.process

    def _run(self, argv, output, **options):
        if self._can_fork() and options.keys() <= {"timeout"}:
            return self._fork(argv, output).wait(**options)
        return subprocess.run(
            argv, cwd=self.path, env=self.env, text=True, stdout=output, stderr=output, **options
        ).returncode

    def _can_fork(self):
        is_as_the_server = start_up_variables(self.env) == self._start_up_variables
        return self.preloads is not None and is_as_the_server and "TENURE_LIMITS" in self.env

    def _fork(self, argv, output):
        return ForkedCommand(argv, self.path, self.env, output, self.preloads)

    def finish(self, expect=0):
        assert self.process.wait(200) == expect, self.output
        return self.output

    @property
    def output(self):
        return (self.path / "output").read_text()

    @property
    def client(self):
        return tenure.connect(self.dir)

    def until(self, condition):
        """The first live status that meets the condition."""

        def check():
            assert self.process is None or self.process.poll() is None, self.output
            with contextlib.suppress(tenure.JobError, tenure.RequestFailed):
                status = self.client.status()
                return status if status["live"] and condition(status) else None

        return wait_for(check)

    def pids(self, role):
        return [a["pid"] for a in self.client.status()["actors"] if a["role"] == role]

    def events(self, *kinds):
        events = read_lines(self.dir / "events.jsonl")
        return [event for event in events if not kinds or event["event"] in kinds]

    def metrics(self):
        return read_lines(self.dir / "metrics.jsonl")

    def checkpoint(self):
        """The contents of the newest checkpoint file."""
        import torch

        return decoded(torch.load(max(self.dir.glob("checkpoints/step-*.pt")), weights_only=True))

    def processes(self):
        """Every live process that descends from this lab's commands."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("LAB_MARK") == self._mark and not gone(process.pid):
                    found.append(process)
        return found
