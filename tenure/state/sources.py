"""The kinds of file that `--from` takes, told apart without importing torch."""

import json
from pathlib import Path

import attrs

from tenure.job.errors import JobError


@attrs.frozen
class ImportKind:
    """How to read a file from outside the run."""

    advance_scheduler: bool = False
    """It was saved before its scheduler stepped."""
    is_trusted: bool = False
    """Its pickles may run any code."""


def is_sharded(path: Path) -> bool:
    """Whether it is taken for a `torch.distributed.checkpoint` folder, whole or torn."""
    return path.is_dir() and ((path / ".metadata").exists() or not weights_in(path))


def weights_in(path: Path) -> list[Path]:
    """The safetensors files that it is, or that `save_pretrained` has left in it."""
    if path.is_file():
        with open(path, "rb") as file:
            head = file.read(9)
        # They begin with the length of a JSON header. A hub's cache has them without a suffix.
        is_one = head[8:] == b"{" and int.from_bytes(head[:8], "little") < 1 << 27
        return [path] if is_one else []
    for index in sorted(path.glob("*.safetensors.index.json")):
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JobError(f"{index} does not list the files of the weights") from None
        return [path / name for name in sorted(names)]
    return [file for file in [path / "model.safetensors"] if file.is_file()]
