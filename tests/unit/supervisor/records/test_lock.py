"""One run folder has one live run."""

import errno
import fcntl
import os

import pytest

import tenure
from tenure.supervisor.records.folder import RunFolder


def test_a_folder_without_locks_still_keeps_out_a_second_run(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    first = RunFolder(tmp_path)
    assert first.claim().is_local
    with pytest.raises(tenure.JobError, match="already live"):
        RunFolder(tmp_path).claim()
    del first
    assert RunFolder(tmp_path).claim().is_local
