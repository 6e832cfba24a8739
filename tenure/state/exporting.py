"""This module does the work of `tenure export`, which writes a checkpoint as one file.

Every tensor in that file is whole. Exporting needs neither the job nor a process group.
"""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tenure.job.errors import JobError
from tenure.state import checkpoint, migrations
from tenure.state.drafts import plainly_named, replacing
from tenure.state.encoding import decode_branch
from tenure.state.opening import read_outline, read_whole


def export(source: Path, out: Path, name: str | None) -> tuple[int, str]:
    """Writes a checkpoint to `out`, or with `name` only that kept object's state.

    Returns the checkpoint's step, and a phrase that says what the file lacks, if anything.
    """
    try:
        contents, per_rank = read_whole(source)
    except checkpoint.TornFile as error:
        raise JobError(
            f"{source} is damaged or incomplete: {error}; choose another with --step"
        ) from None
    contents = migrations.upgrade_contents(contents)
    states, frozen = contents["state"], contents["kept"]["frozen"]
    if name is None and out.suffix == ".safetensors":
        name = _only_module(states)
    if name is not None and name not in states:
        why = (
            "differs from rank to rank" if name in per_rank else f"is not among {', '.join(states)}"
        )
        raise JobError(f"{name} {why}, so it cannot be exported")
    lacks = []
    try:
        if name is None:
            checkpoint.save(out, contents)
        elif out.suffix == ".safetensors":
            _save_tensors(name, states[name], out)
        else:
            try:
                state = decode_branch(states[name], contents)
            except Exception:  # Unpickling may need the job's classes, and may raise anything.
                state = states[name]
                lacks.append("the values that only your own code can unpickle")
            checkpoint.save(out, state)
    except (OSError, safetensors.SafetensorError) as error:
        raise JobError(f"could not write {out}: {getattr(error, 'strerror', error)}") from None
    exported = [each for each in frozen if name in (None, each)]
    if count := sum(len(frozen[each].keys() - states[each].keys()) for each in exported):
        lacks.append(f"{count} frozen weights")
    if name is None:
        lacks += [f"the per-rank {each}" for each in per_rank]
    return contents[checkpoint.BLOCK]["step"], " and ".join(lacks)


def names_in(source: Path) -> list[str]:
    """Returns the names of a checkpoint's objects, or none if it is torn."""
    try:
        return list(migrations.upgrade_contents(read_outline(source))["state"])
    except checkpoint.TornFile:
        return []


def _is_flat(state: Any) -> bool:
    """Says whether the state is only tensors by name, which is all that safetensors can hold."""
    return isinstance(state, Mapping) and bool(state) and all(map(torch.is_tensor, state.values()))


def _only_module(states: dict[str, Any]) -> str:
    names = [name for name, state in states.items() if _is_flat(state)]
    if len(names) != 1:
        raise JobError(
            f"a .safetensors file holds one module; give --object, of {', '.join(states)}"
        )
    return names[0]


def _save_tensors(name: str, state: Any, out: Path) -> None:
    if not _is_flat(state):
        raise JobError(f"{name} holds more than tensors by name, so it needs a .pt file")
    seen: set[int] = set()
    # The format has no ties, so each tensor that shares memory gets a copy of its own.
    for key, tensor in state.items():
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
