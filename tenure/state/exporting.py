"""A checkpoint as one file of whole tensors. It needs no job and no process group."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tenure.job.errors import JobError
from tenure.state import checkpoint
from tenure.state.drafts import plainly_named, replacing
from tenure.state.opening import Folder


def export(source: Path, out: Path, name: str | None) -> tuple[int, str]:
    """Returns the step, and what the file lacks, in words."""
    try:
        contents, per_rank = (
            Folder(source).whole() if source.is_dir() else (checkpoint.load(source), [])
        )
    except checkpoint.TornFile as error:
        raise JobError(f"{source} is torn: {error}; choose another with --step") from None
    states, frozen = contents["state"], contents.get("kept", {}).get("frozen", {})
    if name is None and out.suffix == ".safetensors":
        name = _only_module(states)
    if name is not None and name not in states:
        why = "is kept per rank" if name in per_rank else f"is not among {', '.join(states)}"
        raise JobError(f"{name} {why}, so it cannot be exported")
    try:
        if name is not None and out.suffix == ".safetensors":
            _save_tensors(name, states[name], out)
        else:
            checkpoint.save(out, contents if name is None else states[name])
    except (OSError, safetensors.SafetensorError) as error:
        raise JobError(f"could not write {out}: {getattr(error, 'strerror', error)}") from None
    count = sum(
        len(frozen.get(n, {}).keys() - states[n].keys()) for n in frozen if name in (None, n)
    )
    lacks = [f"{count} frozen weights"] * bool(count)
    lacks += [f"the per-rank {each}" for each in per_rank if name is None]
    return contents["tenure"]["step"], " and ".join(lacks)


def _is_flat(state: Any) -> bool:
    return isinstance(state, Mapping) and bool(state) and all(map(torch.is_tensor, state.values()))


def _only_module(states: dict[str, Any]) -> str:
    names = [name for name, state in states.items() if _is_flat(state)]
    if len(names) != 1:
        raise JobError(f"a .safetensors file holds one module; give --name, of {', '.join(states)}")
    return names[0]


def _save_tensors(name: str, state: Any, out: Path) -> None:
    if not _is_flat(state):
        raise JobError(f"{name} holds more than tensors by name, so it needs a .pt file")
    seen: set[int] = set()
    for key, tensor in state.items():  # The format has no ties.
        is_shared = (address := tensor.untyped_storage().data_ptr()) in seen
        seen.add(address)
        state[key] = tensor.contiguous().clone() if is_shared else tensor.contiguous()
    # Safetensors takes only names in UTF-8, and makes a file of its own under the one that it gets.
    with (
        replacing(out) as draft,
        plainly_named(draft.parent) as folder,
        tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch,
    ):
        safetensors.torch.save_file(dict(state), f"{scratch}/weights", {"format": "pt"})
        os.replace(f"{scratch}/weights", draft)
