"""This module describes a checkpoint from outside the run, such as `--from` names.

It does not import torch, since the command line and the supervisor use it.
"""

import json
from pathlib import Path

import attrs

from tenure.job.errors import JobError


@attrs.frozen
class ImportKind:
    """The user's instructions for reading a checkpoint from outside the run."""

    advance_scheduler: bool = False
    """The checkpoint was saved before its scheduler stepped, so that must step once more."""
    is_trusted: bool = False
    """The user gave `--trust`, so the checkpoint's pickles may run any code."""


def weights_in(path: Path) -> list[Path]:
    """Returns the safetensors files at this path, or an empty list if there are none.

    The path may be one such file, or a folder that `save_pretrained` has written.
    """
    if path.is_file():
        with open(path, "rb") as file:
            head = file.read(9)
        # A hub's cache stores these files without a suffix, so go by the contents. They begin with
        # the length of a JSON header, in eight bytes, and then that header.
        is_safetensors = head[8:] == b"{" and int.from_bytes(head[:8], "little") < 1 << 27
        return [path] if is_safetensors else []
    for index in sorted(path.glob("*.safetensors.index.json")):
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JobError(f"{index} does not list the files of the weights") from None
        return [path / name for name in sorted(names)]
    return [file for file in [path / "model.safetensors"] if file.is_file()]
