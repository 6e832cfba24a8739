"""The checkpoint file: what it can hold, and which files are torn or refused."""

import errno
import os

import numpy as np
import pytest
import torch

from tenure.actors import checkpoint
from tenure.actors.job import JobError


def write(path, block=None, **run_state):
    state = {"model": {"weight": torch.full((256,), 7.0)}}
    checkpoint.write(path, {"state": state, "run_state": run_state, "constructed": {}}, block or {})
    return path


def test_any_value_survives_and_none_keeps_the_weights_from_loading(tmp_path):
    values = {"seen": {1, 2}, "best": np.float32(0.5), "folder": tmp_path, "odd": {"__pickle__": 1}}
    path = write(tmp_path / "a.pt", **values)
    assert torch.load(path, weights_only=True)["state"]["model"]["weight"][0] == 7
    assert checkpoint.read(path)[0]["run_state"] == values


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(np.float32([7, 7]).tobytes(), bytes(8), 1),
    ],
    ids=["empty", "cut short", "a hole in a tensor"],
)
def test_damage_is_noticed(tmp_path, damage):
    path = write(tmp_path / "a.pt")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(checkpoint.TornFile):
        checkpoint.read(path)


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(JobError, match="format version 2"):
        checkpoint.read(write(tmp_path / "a.pt", {"format": 2}))


def test_a_pickled_model_is_refused(tmp_path):
    torch.save({"model": torch.nn.Linear(1, 1)}, tmp_path / "a.pt")
    with pytest.raises(JobError, match="pickled objects"):
        checkpoint.read(tmp_path / "a.pt")


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = write(tmp_path / "a.pt", attempt=1)
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="No space left"):
        write(path, attempt=2)
    assert checkpoint.read(path)[0]["run_state"] == {"attempt": 1}
    assert list(tmp_path.iterdir()) == [path]
