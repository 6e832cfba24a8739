"""This module reads the GPUs' memory and mode through NVML, which needs no CUDA context.

On a host with no driver it finds no GPUs.
"""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import pynvml

from tenure.actors.consumer.protocol import GpuMemory


@attrs.frozen
class HostGpu:
    """One GPU of this machine. `index` is its number in `nvidia-smi`."""

    index: int
    uuid: str
    model: str


def host_gpus() -> list[HostGpu]:
    """Returns the GPUs that this process may use, whatever `CUDA_VISIBLE_DEVICES` says."""
    gpus = []
    for uuid, (index, handle) in _find().items():
        model = ""
        with contextlib.suppress(pynvml.NVMLError):
            model = pynvml.nvmlDeviceGetName(handle)
        gpus.append(HostGpu(index, uuid, model))
    return gpus


def used_by(pids: Collection[int | None]) -> set[str]:
    """Returns the UUIDs of the GPUs on which NVML finds any of these processes."""
    used = set()
    for uuid, (_, handle) in _find().items():
        with contextlib.suppress(pynvml.NVMLError):
            if any(
                each.pid in pids for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            ):
                used.add(uuid)
    return used


def visible(uuids: Sequence[str], mask: str | None) -> list[int]:
    """Returns the indices of the GPUs that a value of `CUDA_VISIBLE_DEVICES` names.

    As in CUDA, a bad entry ends the list.
    """
    if mask is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in map(str.strip, mask.split(",")):
        if entry.isdecimal():
            matches = [int(entry)] if int(entry) < len(uuids) else []
        elif entry.startswith("GPU-"):
            matches = [at for at, uuid in enumerate(uuids) if uuid.startswith(entry)]
        else:
            matches = []
        if len(matches) != 1:
            break
        if matches[0] in chosen:  # CUDA sees no GPU at all if one is named twice.
            return []
        chosen += matches
    return chosen


class Gpus:
    """`Gpus` finds the host's GPUs when it is first asked, and reports on those of this run."""

    def __init__(self) -> None:
        self._handles: dict[str, tuple[int, Any]] | None = None

    def read(self, consumers: Mapping[str, tuple[int | None, GpuMemory]]) -> list[dict[str, Any]]:
        """Returns the status's entry for each GPU.

        `consumers` has each consumer's process ID and torch's own figures, by its name.
        """
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        if mask == "":
            return []
        if self._handles is None:
            self._handles = _find()
        uuids = list(self._handles)
        # CUDA may number the GPUs otherwise than NVML does, so the consumers' UUIDs come first.
        used = [uuids.index(each.uuid) for _, each in consumers.values() if each.uuid in uuids]
        masked = visible(uuids, mask)
        count = max(len(masked), len(set(used)))
        shown = list(dict.fromkeys([*used, *masked]))[:count]
        entries = []
        for at in sorted(shown):
            index, handle = self._handles[uuids[at]]
            entries.append(_read(index, handle, uuids[at], consumers))
        return entries


def are_exclusive(uuids: Collection[str] = ()) -> bool:
    """Returns whether any of these GPUs admits one process only. With none given, all must.

    Under MPS the one process is its server, through which any number may share the GPU.
    """
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    if mask == "" or os.path.exists(os.path.join(pipes, "control")):
        return False
    modes = {}
    for uuid, (_, handle) in _find().items():
        modes[uuid] = False
        with contextlib.suppress(pynvml.NVMLError):
            mode = pynvml.nvmlDeviceGetComputeMode(handle)
            modes[uuid] = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    if uuids:
        return any(map(modes.get, uuids))
    listed = list(modes)
    return {modes[listed[at]] for at in visible(listed, mask)} == {True}


def _find() -> dict[str, tuple[int, Any]]:
    """Returns each GPU's index and handle, by UUID."""
    found = {}
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # One that we may not use, or that is lost.
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                found[pynvml.nvmlDeviceGetUUID(handle)] = index, handle
    return found


def _read(
    index: int, handle: Any, uuid: str, consumers: Mapping[str, tuple[int | None, GpuMemory]]
) -> dict[str, Any]:
    """Returns one GPU's entry, with None for whatever NVML cannot say."""
    own = {name: entry for name, entry in consumers.items() if entry[1].uuid == uuid}
    model = total = used = None
    by_pid: dict[int | None, int | None] = {}
    with contextlib.suppress(pynvml.NVMLError):  # Some GPUs support one query and not the other.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, used = memory.total, memory.used
    with contextlib.suppress(pynvml.NVMLError):
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        by_pid = {process.pid: process.usedGpuMemory for process in processes}
    with contextlib.suppress(pynvml.NVMLError):
        model = pynvml.nvmlDeviceGetName(handle)
    # In a container NVML may give the host's PIDs, and then our share is unknown, not zero.
    own_bytes = [by_pid.get(pid) for pid, _ in own.values()]
    return {
        "index": index,
        "uuid": uuid,
        "name": model,
        "total_bytes": total,
        "used_bytes": used,
        "run_bytes": None if None in own_bytes else sum(filter(None, own_bytes)),
        "consumers": [
            {
                "name": name,
                "process_bytes": by_pid.get(pid),
                "allocated_bytes": figures.allocated_bytes,
                "reserved_bytes": figures.reserved_bytes,
                "peak_bytes": figures.peak_bytes,
            }
            for name, (pid, figures) in own.items()
        ],
    }
