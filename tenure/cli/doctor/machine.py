"""This module has the doctor's checks of the machine itself, which need no run.

Each check returns a line about what it has found, or raises `CheckFailed` or `CheckSkipped`.
"""

import os
import platform
import resource
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tenure.cli.doctor.finding import CheckFailed, CheckSkipped
from tenure.data.slots.memory import cgroup_free_bytes, format_bytes, free_bytes
from tenure.supervisor.node import priority
from tenure.supervisor.node.gpus import Gpus, are_exclusive
from tenure.supervisor.node.usage import quota_cores
from tenure.supervisor.records.folder import RunFolder, write_json

_LEAST_MEMORY_BYTES = 1 << 30
_LEAST_DISK_BYTES = 64 << 20
_OLDEST_TORCH = "2.6"
_SELF_TEST_TIMEOUT_S = 60


def python() -> str:
    memory = "memfd" if hasattr(os, "memfd_create") else "no os.memfd_create"
    return f"{platform.python_version()} on {platform.platform()}, {memory}"


def frames() -> str:
    """Runs the state tracker's self-test, in a process of its own since it may crash."""
    command = [sys.executable, "-m", "tenure.state.tracking.selftest"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_SELF_TEST_TIMEOUT_S)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        reason = f"Tenure cannot read this Python's frames ({cause}); use CPython 3.11 to 3.14"
        raise CheckFailed(reason, done.stderr)
    return "variables, iterators and generators can be saved"


def pytorch() -> str:
    import torch

    if torch.__version__ < _OLDEST_TORCH:
        raise CheckFailed(f"{torch.__version__} is older than {_OLDEST_TORCH}; upgrade torch")
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "for the CPU alone"
    return f"{torch.__version__}, built {build}"


def memory() -> str:
    total, free = psutil.virtual_memory().total, free_bytes()
    found = f"{format_bytes(free)} free of {format_bytes(total)}"
    if free < _LEAST_MEMORY_BYTES:
        raise CheckFailed(f"{found}; even a small run needs {format_bytes(_LEAST_MEMORY_BYTES)}")
    return found


def limits() -> str:
    """Reports the limits on memory, cores, descriptors and priorities. It never fails."""
    memory = "no cgroup memory limit"
    left_bytes = min(cgroup_free_bytes(), default=None)
    if left_bytes is not None and left_bytes < psutil.virtual_memory().total:
        memory = f"a cgroup leaves {format_bytes(left_bytes)}"
    cores = min(len(os.sched_getaffinity(0)), quota_cores())
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    standbys = "at nice 10" if priority.can_renice() else "as batch tasks"
    return f"{memory}, {cores:g} cores, {descriptors:,} open files, standbys warm up {standbys}"


def file_system(scratch: Path) -> str:
    """Tries what a run does with its folder: locking it, replacing a file, and binding a socket."""
    folder = RunFolder(scratch / "files")
    lock = folder.claim()
    write_json(folder.record, {"id": "doctor"})
    if not folder.recorded():
        raise CheckFailed("a file cannot be written and renamed")
    with socket.socket(socket.AF_UNIX) as listener, folder.socket_address() as address:
        try:
            listener.bind(address)
        except OSError as error:
            raise CheckFailed(f"it cannot hold the control socket: {error.strerror}") from None
    kind = _file_system_type(folder.path)
    free = shutil.disk_usage(scratch).free
    found = f"{kind}, {format_bytes(free)} free"
    if free < _LEAST_DISK_BYTES:
        raise CheckFailed(f"{found}, which is too little; make room, or try another --run-dir")
    if lock.is_local:
        found += ", no locks between machines"
    if kind == "tmpfs":
        found += ", lost at a reboot"
    return found


def _file_system_type(path: Path) -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    if not mounts:
        return "unknown"
    # The deepest mount point wins, and of two mounts at one point the later hides the earlier.
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def has_exclusive_gpus() -> bool:
    return are_exclusive()


def gpus() -> str:
    """Lists the GPUs. It fails if the driver has some that torch cannot use."""
    listed = [f"{gpu['name']} ({format_bytes(gpu['total_bytes'] or 0)})" for gpu in Gpus().read({})]
    if not (count := gpu_count()):
        if listed:
            raise CheckFailed(
                f"the driver has {', '.join(listed)}, but this torch cannot use CUDA; install a "
                "build of torch for this driver's CUDA version"
            )
        raise CheckSkipped("none can be seen")
    return ", ".join(listed) or f"{count}, which NVML does not list"
