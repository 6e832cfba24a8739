"""An error that only comes by is never taken for a fault of the state, wherever it lands."""

import array
import collections
import functools
import hashlib
import inspect
import itertools
import pickle
import signal
import sys

import pytest
import torch
from resuming import begin

from tenure.actors.consumer.failure import describe
from tenure.actors.phases import Phase
from tenure.data.digest import digest
from tenure.job.errors import FailureKind, JobError
from tenure.job.interruptions import is_from_signal_handler
from tenure.loop.run import loggable
from tenure.state import checkpoint
from tenure.state.proof import ReadBackCheck
from tenure.state.snapshot import Pickled, SnapshotState

# The buffers' modules are left out. They have finalizers, from which Python lets no error out.
INTERRUPTED = (
    *("tenure.state.tracking", "tenure.state.snapshot", "tenure.state.checkpoint"),
    *("tenure.data.digest", __name__),
)


class Alarm(RuntimeError):
    pass


def ring(number, frame):
    raise Alarm


class Watchdog:
    def __call__(self, *_):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        raise Alarm


@pytest.fixture(autouse=True)
def handler():
    before = signal.signal(signal.SIGUSR2, ring)
    yield
    signal.signal(signal.SIGUSR2, before)


class Note:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return Note, (self.value,)


def set_up(held):
    held.bytes, held.hash, held.notes = array.array("b"), hashlib.md5(), collections.deque()
    held.members = iter({1, 2, 3})
    held.keys = iter(collections.OrderedDict(a=1, b=2))


def changed():
    held, tracker = begin(set_up)
    held.bytes.append(next(held.members))
    next(held.keys)
    held.notes.append(Note(functools.partial(max, 1)))
    return tracker


def restoring(_):
    changes = pickle.loads(pickle.dumps(changed().capture()))
    return functools.partial(begin(set_up)[1].restore, changes)


def loading(folder):
    torch.save(Note(1), folder / "old.pt", _use_new_zipfile_serialization=False)
    return functools.partial(checkpoint.load, folder / "old.pt")


TASKS = {
    "capture": lambda _: changed().capture,
    "restore": restoring,
    "pickle": lambda _: functools.partial(Pickled, SnapshotState({"note": Note(1)})),
    "read back": lambda _: functools.partial(ReadBackCheck().check, SnapshotState({"a": Note(1)})),
    "digest": lambda _: functools.partial(digest, Note(1)),
    "load": loading,
}


def interrupt(task, at):
    """Sends the signal as the task begins its nth call. Returns whether it came to that call."""
    calls = itertools.count()

    def on_call(frame, *_):
        is_ours = frame.f_globals["__name__"].startswith(INTERRUPTED)
        # A generator, too, may be run by its finalizer.
        if is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == at:
            signal.raise_signal(signal.SIGUSR2)

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        task()
    except Alarm:
        return True
    finally:
        sys.settrace(before)
    assert next(calls) <= at, f"the error in call {at} was lost"
    return False


@pytest.mark.parametrize("name", TASKS)
def test_a_handlers_error_comes_out_of_every_call(name, tmp_path):
    TASKS[name](tmp_path)()  # It fills the caches, so that each later run makes the same calls.
    ends = next(at for at in itertools.count() if not interrupt(TASKS[name](tmp_path), at))
    assert ends > 1


@pytest.mark.parametrize("raising", [ring, Watchdog(), functools.partial(Watchdog(), "hung")])
def test_any_callable_is_known_as_a_handler(raising):
    signal.signal(signal.SIGUSR2, raising)
    with pytest.raises(Alarm) as signalled:
        signal.raise_signal(signal.SIGUSR2)
    with pytest.raises(Alarm) as called:
        raising(0, None)
    assert is_from_signal_handler(signalled.value)
    assert not is_from_signal_handler(called.value)


@pytest.mark.parametrize(("error", "raised"), [(MemoryError, MemoryError), (TypeError, JobError)])
def test_a_state_is_refused_for_its_own_error_but_not_for_a_lack_of_memory(error, raised):
    class Failing:
        def __reduce__(self):
            raise error("the cause")

    with pytest.raises(raised, match="the cause"):
        Pickled(SnapshotState({"state": Failing()}))


@pytest.mark.parametrize(("kind", "is_signalled"), [("error", True), ("refusal", False)])
def test_a_refusal_that_a_handler_has_caused_is_reported_as_a_crash(kind, is_signalled):
    class Value:
        def __float__(self):
            return signal.raise_signal(signal.SIGUSR2) if is_signalled else ring(0, None)

    with pytest.raises(JobError) as caught:
        loggable("loss", Value())
    assert describe(caught.value, Phase.FORWARD).kind is FailureKind(kind)
