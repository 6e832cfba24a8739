"""Hypothesis profiles, the order of tests that share a run, and the skips for what is lacking."""

import pytest
from hypothesis import HealthCheck, settings

from harness import Lab

_COMMON = settings(deadline=None, stateful_step_count=20, suppress_health_check=list(HealthCheck))

# The counts are for each state machine.
settings.register_profile("quick", _COMMON, max_examples=300, derandomize=True, database=None)
settings.register_profile("long", _COMMON, max_examples=20_000, derandomize=False, print_blob=True)
settings.load_profile("quick")

_PLACE = pytest.StashKey[int]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cold", action="store_true", help="ignore the `preloaded` mark")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "preloaded(*modules): its commands are forked from tests/support/forkserver.py"
    )
    config.addinivalue_line("markers", "cold: is an exception to its module's `preloaded`")


@pytest.hookimpl(tryfirst=True)  # Before any fixture makes a lab.
def pytest_runtest_setup(item: pytest.Item) -> None:
    mark = item.get_closest_marker("preloaded")
    is_cold = item.config.getoption("cold") or item.get_closest_marker("cold")
    Lab.preloads = mark.args if mark and not is_cold else None


def pytest_collection_finish(session: pytest.Session) -> None:
    for place, item in enumerate(session.items):
        item.stash[_PLACE] = place


def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """A stolen test gets fresh fixtures, and not a run that the tests after it have changed."""
    if nextitem and nextitem.stash[_PLACE] < item.stash[_PLACE]:
        return item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    return None


def pytest_itemcollected(item: pytest.Function) -> None:
    if {"Lab", "Hosts", "run_job", "soak"} & vars(item.module).keys():
        item.add_marker("real")
    if item.path.parent.name in ("recovery", "training", "data", "hosts"):
        item.add_marker("preloaded")


@pytest.hookimpl(trylast=True)  # After `-m` and `-k` have deselected.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    import torch

    # Unlike `is_available`, this asks NVML, so the test process can still fork.
    lacking = {"cuda": not torch.cuda.device_count()}
    reasons = {"cuda": "needs a GPU"}
    lacking["sharded"] = torch.__version__ < "2.7"
    reasons["sharded"] = "torch 2.6 cannot run fully_shard on the CPU"
    for item in items:
        for name, reason in reasons.items():
            if lacking[name] and item.get_closest_marker(name):
                item.add_marker(pytest.mark.skip(reason=reason))
