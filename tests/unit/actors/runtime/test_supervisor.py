import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import attrs
import psutil
import pytest

import tenure
from harness import ROOT, gone, wait_for
from tenure import ActorSpec, Supervisor


@attrs.frozen
class Echo:
    value: object = None


@attrs.frozen
class Do:
    what: str
    descriptor: object = None


@attrs.frozen
class Unknown:
    pass


class Subject(tenure.Actor):
    accepts = (Echo, Do)

    def __init__(self, name="", diary=None):
        self.name, self.diary, self.heard = name, diary, []
        self.note("start")

    def note(self, what):
        if self.diary:
            with open(self.diary, "a") as file:
                print(what, self.name, file=file)

    def on_stop(self):
        self.note("stop")

    def receive(self, message):
        match message:
            case Echo(value):
                self.heard.append(value)
                return value
            case Do("recall"):
                return self.heard
            case Do("raise"):
                raise KeyError("planted")
            case Do("die"):
                os.kill(os.getpid(), signal.SIGKILL)
            case Do("hold the GIL"):
                ctypes.PyDLL(None).sleep(1000)
                ctypes.PyDLL(None).sleep(1000)
            case Do("read", descriptor):
                return os.read(descriptor.fileno(), 100)
            case Do("start a process"):
                return subprocess.Popen(["sleep", "1000"]).pid
            case Do("unpicklable"):
                return lambda: None


@pytest.fixture
def ref():
    with Supervisor([ActorSpec("subject", Subject)]) as supervisor:
        yield supervisor.ref("subject")


def test_tells_and_asks_arrive_in_order_however_many_or_large(ref):
    for number in range(3000):
        ref.tell(Echo(number))
    assert ref.ask(Do("recall")) == list(range(3000))
    large = os.urandom(5_000_000)
    assert ref.ask(Echo(large)) == large
    assert ref.pid != os.getpid()


def test_an_undeclared_message_is_an_error_at_the_sender(ref):
    for send in (ref.tell, ref.ask):
        with pytest.raises(tenure.UndeclaredMessage, match="does not accept Unknown"):
            send(Unknown())
    assert ref.ask(Do("recall")) == []


def test_only_frozen_attrs_classes_can_be_declared():
    @attrs.define
    class Mutable:
        pass

    for kind in (Mutable, dict):
        with pytest.raises(TypeError, match="frozen"):
            type("Bad", (tenure.Actor,), {"accepts": (kind,)})


def test_a_remote_error_keeps_its_traceback_and_the_actor(ref):
    pid = ref.pid
    with pytest.raises(tenure.RemoteError) as caught:
        ref.ask(Do("raise"))
    assert 'raise KeyError("planted")' in caught.value.traceback
    with pytest.raises(tenure.RemoteError, match=r"pickle|local object"):
        ref.ask(Do("unpicklable"))
    assert ref.pid == pid


def test_an_error_after_a_tell_restarts_the_actor(ref):
    pid = ref.pid
    ref.tell(Do("raise"))
    wait_for(lambda: ref.pid != pid)
    assert ref.ask(Echo(1)) == 1


def test_a_pending_ask_fails_when_its_actor_dies(ref):
    with pytest.raises(tenure.ActorDied, match="killed by SIGKILL"):
        ref.ask(Do("die"))
    assert ref.ask(Echo("again")) == "again"


def test_descriptors_pass_and_a_late_answer_is_not_taken_for_the_next(ref):
    reader, writer = os.pipe()
    with pytest.raises(tenure.AskTimeout):
        ref.ask(Do("read", tenure.Descriptor.duplicate(reader)), timeout=0.1)
    os.write(writer, b"late")
    assert ref.ask(Echo("next")) == "next"
    os.write(writer, b"prompt")
    assert ref.ask(Do("read", tenure.Descriptor(reader))) == b"prompt"
    os.close(writer)


@pytest.mark.parametrize(
    ("strategy", "restart"),
    [
        ("one_for_one", ["start b"]),
        ("rest_for_one", ["stop c", "start b", "start c"]),
        ("one_for_all", ["stop c", "stop a", "start a", "start b", "start c"]),
    ],
)
def test_actors_start_in_order_and_stop_in_reverse(tmp_path, strategy, restart):
    diary = tmp_path / "diary"
    specs = [ActorSpec(name, Subject, args=(name, diary)) for name in "abc"]
    with Supervisor(specs, strategy=strategy) as supervisor, pytest.raises(tenure.ActorDied):
        supervisor.ref("b").ask(Do("die"))
    first, last = ["start a", "start b", "start c"], ["stop c", "stop b", "stop a"]
    assert diary.read_text().splitlines() == first + restart + last


def test_the_supervisor_gives_up_when_the_budget_is_spent():
    with Supervisor([ActorSpec("a", Subject), ActorSpec("b", Subject)], max_restarts=2) as tree:
        bystander = tree.ref("b").pid
        for _ in range(3):
            with pytest.raises(tenure.ActorDied, match="before it answered"):
                tree.ref("a").ask(Do("die"))
        with pytest.raises(tenure.ActorDied, match="gave up: a died too often"):
            tree.ref("a").ask(Echo())
        assert gone(bystander)


def test_an_actor_that_cannot_start_fails_the_with_block_with_its_traceback():
    spec = ActorSpec("a", Subject, args=("a", "/no/such/folder/diary"))
    with pytest.raises(tenure.ActorDied, match="FileNotFoundError"), Supervisor([spec]):
        pass


def test_a_hung_actor_is_killed_with_its_stack_and_an_idle_one_is_not():
    specs = [ActorSpec(name, Subject, hang_timeout=0.3) for name in ("hung", "idle")]
    with Supervisor(specs) as supervisor:
        idle = supervisor.ref("idle").pid
        with pytest.raises(tenure.ActorDied, match=r"(?s)hung for more than 0.3 s.*in receive"):
            supervisor.ref("hung").ask(Do("hold the GIL"))
        assert supervisor.ref("idle").pid == idle


def test_a_stopped_actor_is_replaced(ref):
    pid = ref.pid
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: gone(pid))
    assert ref.ask(Echo(2)) == 2


@pytest.mark.parametrize("first_to_notice", ["either", "the actor"])
def test_killing_the_supervisor_kills_the_actors_and_what_they_started(ref, first_to_notice):
    pid, grandchild = ref.pid, ref.ask(Do("start a process"))
    actor = psutil.Process(pid)
    wait_for(lambda: actor.ppid() in [child.pid for child in psutil.Process().children()])
    with contextlib.ExitStack() as held:
        if first_to_notice == "the actor":  # Holding the lifeline open keeps the kernel out of it.
            for link in Path(f"/proc/{actor.ppid()}/fd").iterdir():
                if os.readlink(link).startswith("pipe:"):
                    held.callback(os.close, os.open(link, os.O_RDWR))
        actor.parent().kill()
        wait_for(lambda: gone(pid) and gone(grandchild), 5)


def test_the_example_runs_without_torch():
    program = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    command = [sys.executable, "-c", program + "; assert 'torch' not in sys.modules"]
    output = subprocess.check_output([*command, ROOT / "examples/plain_actors.py"], text=True)
    assert output.splitlines()[1:] == [
        "reader died before it answered: killed by SIGKILL",
        "{'to': 2, 'be': 2}",
    ]
