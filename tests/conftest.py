"""Sets up every test: Hypothesis's profiles, how commands start, and skips for what is lacking.

`unit/` mirrors the source, `models/` holds the state machines' models, and `system/` checks the
promises in real runs. `make test` has one case of each promise; further cases are marked `slow`.
The two halves run as separate sessions in CI, so tests that read the same run are marked alike.
"""

import pytest
from devices import IS_SIMULATED
from hypothesis import HealthCheck, settings

from harness import ROOT, Lab
from tenure.job import wording

_COMMON = settings(deadline=None, stateful_step_count=20, suppress_health_check=list(HealthCheck))

# The counts are for each state machine.
settings.register_profile("quick", _COMMON, max_examples=300, derandomize=True, database=None)
settings.register_profile("long", _COMMON, max_examples=20_000, derandomize=False, print_blob=True)
settings.load_profile("quick")

_SYSTEM = ROOT / "tests" / "system"
# The marks that every test in a folder of `system/` has.
_FOLDER_MARKS = {
    _SYSTEM / "data": ["preloaded"],
    _SYSTEM / "hosts": ["preloaded", "hosts"],
    _SYSTEM / "recovery": ["preloaded"],
    _SYSTEM / "training": ["preloaded"],
}


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="ignore the `preloaded` mark")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "preloaded(*modules): its commands are forked from tests/support/forkserver.py"
    )
    config.addinivalue_line("markers", "cold: is an exception to its module's `preloaded`")


def pytest_itemcollected(item):
    for mark in _FOLDER_MARKS.get(item.path.parent, ()):
        if not item.get_closest_marker(mark):
            item.add_marker(mark)


@pytest.hookimpl(trylast=True)  # After `-m` and `-k` have deselected.
def pytest_collection_modifyitems(items):
    import torch

    reasons = {}
    # Unlike `is_available`, this asks NVML, so the test process can still fork.
    if not torch.cuda.device_count():
        reasons["cuda"] = "needs a GPU"
    if not IS_SIMULATED:
        reasons["sim"] = "needs the stand-in CUDA driver: `make test-sim`"
    if torch.__version__ < "2.7":
        reasons["sharded"] = "torch 2.6 cannot run fully_shard on the CPU"
    for item in items:
        for mark, reason in reasons.items():
            if item.get_closest_marker(mark):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(tryfirst=True)  # Before any fixture makes a lab.
def pytest_runtest_setup(item):
    mark = item.get_closest_marker("preloaded")
    is_cold = item.config.getoption("cold") or item.get_closest_marker("cold")
    Lab.preloads = mark.args if mark and not is_cold else None


@pytest.fixture(autouse=True)
def _wording_of_a_job():
    """Undoes what a test that runs a script in this process has done to the messages' words."""
    yield
    wording.use(is_script=False)


@pytest.fixture(scope="session", autouse=IS_SIMULATED)
def _driver_fault_log(tmp_path_factory):
    """The file in which the stand-in driver reports races, for all processes of this session."""
    path = tmp_path_factory.mktemp("sim") / "faults"
    with pytest.MonkeyPatch.context() as patch, open(path, "a+") as log:
        patch.setenv("SIM_FAULTS", str(path))
        yield log


@pytest.fixture(autouse=IS_SIMULATED)
def driver_faults(_driver_fault_log):
    """Fails a test during which the stand-in driver has reported a fault, in any process.

    A test that provokes one takes the reports away by calling this. A real GPU reports nothing.
    """
    yield _driver_fault_log.read
    if faults := _driver_fault_log.read():
        pytest.fail(f"the stand-in driver reports:\n{faults[:4000]}", pytrace=False)
