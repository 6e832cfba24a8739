"""The copy that bypasses the caches gives the bytes of a plain one, and touches no others."""

import ctypes
import platform

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tenure.data.slots import memory, nontemporal

SOURCE = np.random.default_rng(0).integers(1, 256, 1024, np.uint8)


@given(st.integers(0, 127), st.integers(0, 127), st.integers(0, 800))
@example(0, 0, 0)
def test_any_range_at_any_alignment_is_copied_exactly(to, start, size):
    target, wanted = np.zeros_like(SOURCE), np.zeros_like(SOURCE)
    wanted[to : to + size] = SOURCE[start : start + size]
    nontemporal.copy(target.ctypes.data + to, SOURCE.ctypes.data + start, size)
    assert np.array_equal(target, wanted)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors always get memmove")
def test_memmove_stands_in_only_where_executable_memory_is_forbidden(monkeypatch):
    def forbid(address, size_bytes):
        raise PermissionError

    assert nontemporal.line_copier() is not ctypes.memmove
    monkeypatch.setattr(memory, "make_executable", forbid)
    assert nontemporal.line_copier.__wrapped__() is ctypes.memmove
