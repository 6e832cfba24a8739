"""This module knows how checkpoints lie on a disk: their names, and which are files or folders.

State that every rank shares is saved as one file. Sharded state is saved as a folder in the format
of `torch.distributed.checkpoint`. Code that only handles checkpoints, without reading what is in
them, goes through this module and need not tell the two apart. It does not import torch, so the
supervisor can use it.

Invariant: whatever has a checkpoint's name is complete. It is written under a hidden draft name
and then renamed, and a folder is renamed to a draft name again before it is deleted.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tenure.actors.runtime.descriptors import Descriptor
from tenure.job.errors import JobError
from tenure.state.drafts import DRAFT_SUFFIX, draft_of, sync, token_of
from tenure.state.sources import weights_in

INDEX = ".metadata"
"""The file in a checkpoint folder that says which of the other files count. It is written last."""

NAMED_PATTERNS = ("*.pt", "*.dcp")
"""What `CheckpointStore.path_for_name` can return, as glob patterns."""

_STEP_NAME = re.compile(r"step-(\d{9,})(\.pt)?")


class CheckpointStore:
    """The checkpoints in one directory.

    A run's periodic checkpoints are named by their step, in the run folder's `checkpoints`. Those
    of `run.save` are named by the user, in the run folder itself.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def path_for_step(self, step: int, *, sharded: bool = False) -> Path:
        name = f"step-{step:09d}"
        return self.directory / (name if sharded else f"{name}.pt")

    def path_for_name(self, name: str, *, sharded: bool) -> Path:
        return self.directory / (f"{name}.dcp" if sharded else f"{name}.pt")

    def by_step(self) -> list[tuple[int, Path]]:
        """Lists the step and the path of each periodic checkpoint, newest first."""
        return newest_first(self.directory.glob("step-*"))

    def withdraw_other_format(self, step: int, *, sharded: bool) -> list[Path]:
        """Leaves one checkpoint of a step that was saved both before and after a resharding."""
        return withdraw([self.path_for_step(step, sharded=not sharded)])

    def remove_step_drafts(self) -> None:
        """Deletes what killed writers of periodic checkpoints have left. None may be at work."""
        self._remove_drafts("step-*")

    def remove_named_drafts(self) -> None:
        """Deletes the folders that killed calls of `run.save` have left. None may be at work."""
        self._remove_drafts("*.dcp.*")

    def _remove_drafts(self, pattern: str) -> None:
        for draft in self.directory.glob(f".{pattern}{DRAFT_SUFFIX}"):
            remove(draft)


class FolderDraft(NamedTuple):
    """A hidden folder in which any number of processes put a sharded checkpoint together."""

    path: Path
    target: Path
    """Where the checkpoint will be once it is committed."""

    @classmethod
    def begin(cls, target: Path) -> "FolderDraft":
        """Makes an empty draft. Raises `JobError` if committing it would destroy other data."""
        target = Path(os.path.realpath(target))  # A link is written through.
        if target.exists() and not (target / INDEX).exists():
            is_empty_folder = target.is_dir() and not any(target.iterdir())
            if not is_empty_folder:
                raise JobError(
                    "a sharded checkpoint is a folder, and something else has that name; move "
                    "that away, or choose another name"
                )
        target.parent.mkdir(exist_ok=True)
        draft = cls(draft_of(target), target)
        draft.path.mkdir()
        return draft

    @property
    def token(self) -> str:
        """A random string that is in the name of every file of this draft but the index."""
        return token_of(self.path)

    def commit(self) -> None:
        """Makes the draft the checkpoint. After a power cut, either it or the old one is whole."""
        sync(self.path)
        if (self.target / INDEX).exists():
            self._replace_earlier_checkpoint()
        else:
            self.path.rename(self.target)
        sync(self.target.parent)

    def discard(self) -> None:
        """Deletes the draft, unless it has been committed."""
        remove(self.path)

    def _replace_earlier_checkpoint(self) -> None:
        # A folder that has contents cannot be replaced in one step, but its index can. The two
        # checkpoints' files have different tokens, so they can lie side by side until then.
        for file in list(self.path.iterdir()):
            if file.name != INDEX:
                file.replace(self.target / file.name)
        sync(self.target)
        (self.path / INDEX).replace(self.target / INDEX)
        sync(self.target)
        for file in (*self.target.glob("__*.distcp"), *self.target.glob("rank-*.pt")):
            if self.token not in file.name:
                file.unlink()
        shutil.rmtree(self.path)


def step_of(name: str) -> int | None:
    """Returns the step of the periodic checkpoint with this file name, or None for other names."""
    match = _STEP_NAME.fullmatch(name)
    return int(match[1]) if match else None


def newest_first(paths: Iterable[Path]) -> list[tuple[int, Path]]:
    """Returns the step and the path of those that are periodic checkpoints, by falling step."""
    named = ((step_of(path.name), path) for path in paths)
    return sorted(((step, path) for step, path in named if step is not None), reverse=True)


def is_sharded(path: Path) -> bool:
    """Says whether the path is to be read as a checkpoint folder, be it whole or torn.

    The only other folders that Tenure reads are those that `save_pretrained` writes.
    """
    return path.is_dir() and ((path / INDEX).exists() or not weights_in(path))


def is_importable(path: Path) -> bool:
    """Says whether the path has the outward form of something that `--from` takes."""
    return path.is_file() or (path / INDEX).is_file() or bool(weights_in(path))


def in_copying_order(names: Iterable[str]) -> list[str]:
    """Sorts one checkpoint's files so that a copy which stops halfway lacks the index."""
    return sorted(names, key=lambda name: name.endswith(INDEX))


def copy(checkpoint: Path, target: Path) -> None:
    """Copies a checkpoint that a live run may be about to prune."""
    with holding(checkpoint):
        if checkpoint.is_dir():
            shutil.copytree(checkpoint, target)
        else:
            shutil.copy(checkpoint, target)


def withdraw(checkpoints: Iterable[Path]) -> list[Path]:
    """Turns checkpoints into drafts, and returns those. Unlike removing them, that is quick."""
    drafts = []
    for path in checkpoints:
        with contextlib.suppress(OSError):
            drafts.append(path.rename(draft_of(path)))
    return drafts


def remove(path: Path) -> None:
    """Deletes a checkpoint or a draft if it can. A failure only costs space, so it is ignored."""
    with contextlib.suppress(OSError):
        if not path.is_dir():
            path.unlink()
        elif path.suffix == DRAFT_SUFFIX:
            shutil.rmtree(path)
        else:
            shutil.rmtree(path.rename(draft_of(path)))


@contextlib.contextmanager
def holding(checkpoint: Path) -> Iterator[None]:
    """Keeps a live run from pruning the checkpoint meanwhile, if the file system has locks."""
    with contextlib.closing(Descriptor(os.open(checkpoint, os.O_RDONLY))) as held:
        with contextlib.suppress(OSError):
            fcntl.flock(held, fcntl.LOCK_SH)
        yield


def holding_if_folder(checkpoint: Path) -> contextlib.AbstractContextManager[None]:
    """Is enough for reading each file once: a file that is open outlasts its own removal."""
    return holding(checkpoint) if checkpoint.is_dir() else contextlib.nullcontext()


def is_held(checkpoint: Path) -> bool:
    """Says whether some process is within `holding` for this checkpoint."""
    try:
        with contextlib.closing(Descriptor(os.open(checkpoint, os.O_RDONLY))) as probe:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
