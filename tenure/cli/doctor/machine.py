"""What the machine has. Each function returns what it has found, or raises."""

import os
import platform
import resource
import shutil
import socket
from pathlib import Path

import psutil

from tenure.cli.doctor.finding import CheckFailed, CheckSkipped
from tenure.data.slots.memory import cgroup_room, format_bytes, free_bytes
from tenure.supervisor.node import priority
from tenure.supervisor.node.gpus import Gpus
from tenure.supervisor.node.usage import quota_cores
from tenure.supervisor.records.folder import RunFolder, write_json

_LEAST_MEMORY_BYTES = 1 << 30
_LEAST_DISK_BYTES = 64 << 20
_OLDEST_TORCH = "2.6"


def python() -> str:
    memory = "memfd" if hasattr(os, "memfd_create") else "no os.memfd_create"
    return f"{platform.python_version()} on {platform.platform()}, {memory}"


def pytorch() -> str:
    import torch

    if torch.__version__ < _OLDEST_TORCH:
        raise CheckFailed(f"{torch.__version__} is older than {_OLDEST_TORCH}")
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "for the CPU alone"
    return f"{torch.__version__}, built {build}"


def memory() -> str:
    total, free = psutil.virtual_memory().total, free_bytes()
    found = f"{format_bytes(free)} free of {format_bytes(total)}"
    if free < _LEAST_MEMORY_BYTES:
        raise CheckFailed(
            f"{found}; torch, a worker and a consumer need {format_bytes(_LEAST_MEMORY_BYTES)}"
        )
    return found


def limits() -> str:
    room = min(cgroup_room(), default=None)
    is_limited = room is not None and room < psutil.virtual_memory().total
    cores = min(len(os.sched_getaffinity(0)), quota_cores())
    return ", ".join(
        [
            f"a cgroup leaves {format_bytes(room or 0)}"
            if is_limited
            else "no cgroup memory limit",
            f"{cores:g} cores",
            f"{resource.getrlimit(resource.RLIMIT_NOFILE)[1]:,} descriptors",
            f"standbys warm up {'at nice 10' if priority.can_renice() else 'as batch tasks'}",
        ]
    )


def file_system(scratch: Path) -> str:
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
    mounts = [
        m for m in psutil.disk_partitions(all=True) if folder.path.is_relative_to(m.mountpoint)
    ]
    kind = max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"
    found = f"{kind}, {format_bytes(free := shutil.disk_usage(scratch).free)} free"
    if free < _LEAST_DISK_BYTES:
        raise CheckFailed(found)
    notes = ["no locks between machines"] * lock.is_local + ["lost at a reboot"] * (kind == "tmpfs")
    return ", ".join([found, *notes])


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def gpus() -> str:
    listed = [f"{gpu['name']} ({format_bytes(gpu['total_bytes'] or 0)})" for gpu in Gpus().read({})]
    if not (count := gpu_count()):
        if listed:
            raise CheckFailed(f"the driver has {', '.join(listed)}, but this torch cannot use CUDA")
        raise CheckSkipped("none can be seen")
    return ", ".join(listed) or f"{count}, which NVML does not list"
