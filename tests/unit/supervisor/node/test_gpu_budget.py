"""Standbys get only the GPU memory that the consumers will not want."""

from types import SimpleNamespace

import pytest

from tenure.actors.consumer.protocol import GpuMemory, Metered
from tenure.supervisor.node.gpu_budget import GpuBudget
from tenure.supervisor.node.gpus import Gpus

GIB = 1 << 30


@pytest.fixture
def budget(monkeypatch):
    """Makes the budget beside a consumer with a peak of 8 GiB, on a GPU of 24."""

    def make(reserved_bytes, used_bytes):
        entry = {"uuid": "GPU-a", "total_bytes": 24 * GIB, "used_bytes": used_bytes}
        monkeypatch.setattr(Gpus, "read", lambda self, consumers: [entry])
        gpu = GpuMemory("GPU-a", 24 * GIB, 0, reserved_bytes, peak_bytes=8 * GIB)
        record, child = SimpleNamespace(name="consumer-0"), SimpleNamespace(pid=1)
        member = SimpleNamespace(rank=0, record=record, child=child, metered=Metered(gpu=gpu))
        return GpuBudget([member])

    return make


def test_the_allowance_leaves_the_peak_a_margin_and_a_context_even_after_empty_cache(budget):
    assert budget(8 * GIB, 9 * GIB).allowance(0).size_bytes == 12 * GIB
    assert budget(0, GIB).allowance(0).size_bytes == 12 * GIB


def test_a_standby_is_started_only_if_what_it_needs_is_known_to_be_there(budget):
    crowded = budget(8 * GIB, 16 * GIB)
    assert not crowded.lack(copies=0)
    assert "free GPU memory" in crowded.lack(copies=1)
    assert "NVML does not say" in budget(8 * GIB, None).lack(copies=0)
