"""This module works out which GPUs `--gpus` names, and which ones some code is going to use.

`--gpus` works by setting `CUDA_VISIBLE_DEVICES` for the run's processes. Its numbers are those of
`nvidia-smi`, which orders the GPUs by their bus. CUDA puts the fastest first unless it is told
otherwise, so `CUDA_DEVICE_ORDER` is set too. If the user has set `CUDA_VISIBLE_DEVICES`, as Slurm
does, the numbers count within that list, as torch's do.

A job file's ranks use the first GPUs that they see. A script chooses for itself, so before it has
run, its source and its arguments are all there is to go by.
"""

import ast
import contextlib
import re
import sys
from collections.abc import Mapping, Sequence

import attrs

from tenure.actors.template.code import Code
from tenure.job.errors import JobError
from tenure.supervisor.node.gpus import HostGpu, visible
from tenure.supervisor.records.arguments import named_values

MASK = "CUDA_VISIBLE_DEVICES"
_ORDER, _BY_BUS = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"
_WITHOUT_DEVICES = sys.stdlib_module_names | {"torch", "torchvision", "numpy", "tqdm"}
_ANY_DEVICE = re.compile(r"cuda|device|gpu|accelerat|nccl", re.I)
_EVERY_GPU = re.compile(
    r"Trainer\b|\bDataParallel\b|device_map|device_count|\bFabric\b|LightningCLI|\bspawn\("
)
_NUMBERED_GPU = re.compile(r"\bcuda:(\d+)")


def variables_for(text: str, gpus: Sequence[HostGpu], mask: str | None) -> dict[str, str]:
    """Returns the environment variables that `--gpus TEXT` stands for, or raises `JobError`."""
    if text.strip().lower() == "none":
        return {MASK: ""}
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words):
        raise JobError(f"--gpus takes the GPUs' numbers, as in `--gpus 0,1`, or none; not {text!r}")
    numbers = list(map(int, words))
    if len(set(numbers)) < len(numbers):
        raise JobError(f"--gpus {text} names a GPU twice")
    if mask is None:  # CUDA does not count a GPU that this process may not use, and NVML does.
        entries = {gpu.index: str(at) for at, gpu in enumerate(gpus)}
        known = f"this machine has {listed(list(entries))}"
    else:
        given = [entry.strip() for entry in mask.split(",")]
        count = len(given) if "MIG-" in mask else len(visible([gpu.uuid for gpu in gpus], mask))
        entries = dict(enumerate(given[:count]))
        known = f"the numbers count within {MASK}={mask}, which has {listed(list(entries))}"
    if unknown := [number for number in numbers if number not in entries]:
        cure = ". --gpus says which GPUs to use, and not how many" if entries else ""
        raise JobError(f"there is no GPU {unknown[0]}: {known}{cure if len(numbers) == 1 else ''}")
    chosen = {MASK: ",".join(entries[number] for number in numbers)}
    return chosen | {_ORDER: _BY_BUS} if mask is None else chosen


def listed(numbers: Sequence[int]) -> str:
    """Returns a phrase such as "GPU 0", "GPUs 0,1" or "no GPU"."""
    if not numbers:
        return "no GPU"
    return f"{'GPUs' if len(numbers) > 1 else 'GPU'} {','.join(map(str, numbers))}"


def seen_under(mask: str | None, gpus: Sequence[HostGpu]) -> list[HostGpu]:
    """Returns the GPUs that a process with this `CUDA_VISIBLE_DEVICES` sees, in its order."""
    return [gpus[at] for at in visible([gpu.uuid for gpu in gpus], mask)]


@attrs.frozen
class GpuNeed:
    """The GPUs that some code is expected to use."""

    gpus: frozenset[HostGpu] = frozenset()
    own_mask: str | None = None
    """What the code, or its launcher, always sets `CUDA_VISIBLE_DEVICES` to."""
    takes_all: bool = False
    """It is a script that may spread over every GPU that it sees."""


def need_of(code: Code, ranks: int, gpus: Sequence[HostGpu], env: Mapping[str, str]) -> GpuNeed:
    """Returns what the code is expected to use, with this many ranks on this host."""
    tree = ast.Module([], [])
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        main = next((each for each in code.sources.values() if each.path == code.path), None)
        tree = ast.parse((main or code.main_source()).text)
    own_mask = code.script.variables.get(MASK) if code.script else None
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Subscript(_, ast.Constant(key))], value) if key == MASK:
                if not (node in tree.body and isinstance(value, ast.Constant)):
                    return GpuNeed()  # Only running it will show which.
                own_mask = str(value.value)
    mask = env.get(MASK) if own_mask is None else own_mask
    seen, need = seen_under(mask, gpus), GpuNeed(own_mask=own_mask)
    places = _places_of_script(code, tree, ranks) if code.script else range(ranks)
    # With GPUs of several models, nothing here can tell which CUDA takes for the fastest.
    is_order_unknown = len({gpu.model for gpu in gpus}) > 1 and env.get(_ORDER) != _BY_BUS
    if places is None or (places and mask is None and is_order_unknown):
        return attrs.evolve(need, gpus=frozenset(seen), takes_all=True)
    return attrs.evolve(need, gpus=frozenset(seen[at] for at in places if at < len(seen)))


def _places_of_script(code: Code, tree: ast.Module, ranks: int) -> Sequence[int] | None:
    """Returns the numbers, as torch has them, of the GPUs that a script will use. None is all."""
    text, arguments = ast.unparse(tree), " ".join(code.args)
    values = named_values(code.args)
    if "cpu" in (values.get("device"), values.get("accelerator")):
        return ()
    if not _ANY_DEVICE.search(f"{text} {arguments}") and _imports(tree) <= _WITHOUT_DEVICES:
        return ()
    if code.script and code.script.launcher == "torchrun":
        return range(ranks)
    if _EVERY_GPU.search(text):
        return None
    if named := _NUMBERED_GPU.findall(arguments):
        return list(map(int, named))
    return [*range(ranks), *map(int, _NUMBERED_GPU.findall(text))]


def _imports(tree: ast.Module) -> set[str]:
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append("" if node.level else node.module or "")
    return {name.partition(".")[0] for name in names}
