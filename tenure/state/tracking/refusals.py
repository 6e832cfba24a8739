"""This module refuses a thread that feeds the loop, since a restart could not bring it back.

A restart loses where a thread stands in its code, and the set-up starts the thread afresh. That
does no harm to a heartbeat, a monitor or a thread that writes checkpoints, so those are let be.
But a prefetcher would begin again with its first batch. The two are told apart by what the thread's
code does to the objects that the loop reaches, which is read from its instructions.

Work that ends by itself, such as loading one batch in a pool, is waited for instead. Its result is
then state like any other.

The other refusals are made by the savers, which raise `Unsaveable`.
"""

import dis
import functools
import inspect
import itertools
import queue
import sys
import threading
import time
import traceback
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tenure.job import wording
from tenure.job.errors import JobError
from tenure.job.origin import is_users
from tenure.state.tracking.background import Patience
from tenure.state.tracking.recording import refusal
from tenure.state.tracking.tracker import Tracker

_PUTS = frozenset(("put", "put_nowait"))
_GETS = frozenset(("get", "get_nowait"))
_WRITES = frozenset(("=", "add", "append", "appendleft", "copy_", "extend", "insert", "update"))
_POPS = frozenset(("pop", "popleft"))


class Use(NamedTuple):
    """A method that some code calls on a variable or on an attribute of one.

    "=" stands for setting an attribute or an item, and "rebinding" for setting the variable itself.
    """

    names: tuple[str, ...]
    method: str


class Activation(NamedTuple):
    """One of the user's functions that a thread is in."""

    code: types.CodeType
    variables: Mapping[str, Any]


class ThreadOutput(NamedTuple):
    """Something that a thread writes to, and what its code calls that."""

    name: str
    value: Any


_VARIABLE = object()
"""The value of an output that is a global or a closure's variable."""


@functools.cache
def _uses_in(code: types.CodeType) -> frozenset[Use]:
    uses = set()
    chains: list[tuple[str, ...]] = [(), ()]
    """What the last instructions have loaded, such as `("self", "queue")`."""
    instructions = list(dis.get_instructions(code))
    for at, instruction in enumerate(instructions):
        name, argument = instruction.opname, instruction.argval
        if "LOAD_FAST" in name or name in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"):
            chains += [(each,) for each in (argument if type(argument) is tuple else [argument])]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            uses.add(Use(chains[-1], argument))
            chains[-1] = chains[-1] and (*chains[-1], argument)
        elif name != "EXTENDED_ARG":
            if name == "STORE_ATTR" and instructions[at - 2].opname == "LOAD_CONST":
                pass  # A flag, as in `self.is_done = True`, hands over no data.
            elif name in ("STORE_ATTR", "STORE_SUBSCR"):
                uses.add(Use(chains[-1 if name == "STORE_ATTR" else -2], "="))
            elif name in ("STORE_DEREF", "STORE_GLOBAL") and argument not in code.co_cellvars:
                uses.add(Use((argument,), "rebinding"))
            chains.append(())
    return frozenset(use for use in uses if use.names)


@functools.cache
def _loops_in(code: types.CodeType) -> frozenset[str]:
    """Returns which of "for" and "while" the code has."""
    instructions = list(dis.get_instructions(code))
    loops = set()
    for jump in instructions:
        if "BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname:
            landing = (each.opname for each in instructions if each.offset >= jump.argval)
            first = next(name for name in landing if name != "EXTENDED_ARG")
            loops.add("for" if first == "FOR_ITER" else "while")
    return frozenset(loops)


def _look_up(names: tuple[str, ...], variables: Mapping[str, Any]) -> Any:
    """Follows a chain of attributes without running any code. Returns None if it breaks off."""
    value = variables.get(names[0])
    for name in names[1:]:
        value = inspect.getattr_static(value, name, None)
    return value


def _stack(frame: types.FrameType) -> list[types.FrameType]:
    """Returns a thread's frames, the outermost first."""
    return [each for each, _ in traceback.walk_stack(frame)][::-1]


def _own(stack: list[types.FrameType]) -> list[Activation]:
    return [
        Activation(frame.f_code, {**frame.f_globals, **frame.f_locals})
        for frame in stack
        if is_users(frame.f_code.co_filename)
    ]


def _about_to_run(thread: threading.Thread) -> list[Activation]:
    """Returns the call of a thread that has started, and has not yet reached the user's code."""
    target: Any = vars(thread).get("_target") or thread.run
    function = getattr(target, "__func__", target)
    if type(function) is not types.FunctionType or not is_users(function.__code__.co_filename):
        return []
    code = function.__code__
    bound = () if function is target else (target.__self__,)
    arguments = zip(code.co_varnames, (*bound, *vars(thread).get("_args", ())), strict=False)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    return [Activation(code, {**function.__globals__, **closure, **dict(arguments)})]


def _outputs_of(calls: list[Activation]) -> tuple[list[ThreadOutput], list[ThreadOutput]]:
    """Returns the queues that some calls put things in, and the other objects that they write.

    A thread that takes its work from a queue follows the loop, so what it writes does not count.
    """
    queues, written, is_consumer = [], [], False
    for code, variables in calls:
        for names, method in sorted(_uses_in(code)):
            if method == "rebinding":
                written.append(ThreadOutput(names[0], _VARIABLE))
            elif method in _PUTS or method in _GETS or method in _WRITES:
                output = ThreadOutput(".".join(names), _look_up(names, variables))
                if isinstance(output.value, queue.Queue | queue.SimpleQueue):
                    is_consumer |= method in _GETS
                    queues += [output] if method in _PUTS else []
                elif method in _WRITES and output.value is not None:
                    written.append(output)
    return queues, [] if is_consumer else written


def _is_prefetcher(calls: list[Activation]) -> bool:
    """Says whether some calls draw from an iterator, or other code pops what they have written.

    That code is looked for in the loop's own functions, and in the methods of the thread's object.
    """
    running = {call.code for call in calls}
    others = [frame.f_code for frame in _stack(sys._getframe())]
    for call in calls:
        methods = vars(type(call.variables.get("self"))).values()
        others += [each.__code__ for each in methods if type(each) is types.FunctionType]
    written = {use.names[-1] for code in running for use in _uses_in(code) if use.method in _WRITES}
    return any("next" in code.co_names for code in running) or any(
        use.method in _POPS and use.names[-1] in written
        for code in others
        if code not in running and is_users(code.co_filename)
        for use in _uses_in(code)
    )


class ThreadCheck:
    """Looks at the other threads of this process before each snapshot."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def settle(self) -> bool:
        """Waits for the work that will end, and says whether there was any.

        Raises `JobError` for a thread that keeps feeding the loop.
        """
        patience: Patience | None = None
        while busy := [
            thread for thread, stack in self._others() if self._is_awaited(thread, stack)
        ]:
            patience = patience or Patience()
            if not patience.goes_on():
                ignoring = wording.pick(job="--ignore or run.ignore", script="--ignore PATH")
                raise JobError(
                    f"the thread {busy[0].name} has been working for the loop for over a minute, "
                    "and the state cannot be saved meanwhile; do that work in the loop, or, if "
                    "the training does not depend on its result, name the thread or its pool with "
                    f"{ignoring}"
                )
            time.sleep(0.001)
        return patience is not None

    def _others(self) -> Iterator[tuple[threading.Thread, list[types.FrameType]]]:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        for thread in threading.enumerate():
            if thread.ident in frames and not self._tracker.is_ignored(thread):
                yield thread, _stack(frames[thread.ident])

    def _is_awaited(self, thread: threading.Thread, stack: list[types.FrameType]) -> bool:
        """Says whether a thread is doing work for the loop that will end. Raises if it will not."""
        frames = _own(stack) or _about_to_run(thread)
        loops = {loop for frame in frames for loop in _loops_in(frame.code)}
        queues, written = _outputs_of(frames)
        is_feeding = bool(loops and (queues or (written and _is_prefetcher(frames))))
        if is_feeding and (path := self._first_path(queues or written)):
            raise refusal(
                path,
                f"is fed by the thread {thread.name}, which runs {frames[0].code.co_qualname}",
                "read the data in the loop or through a DataLoader, whose workers load ahead",
            )
        is_brief = not is_feeding and "while" not in loops
        return bool(is_brief and self._first_path(queues + written)) or self._has_result_coming(
            stack
        )

    def _first_path(self, outputs: list[ThreadOutput]) -> str | None:
        """Returns the path of the first of these that the loop reaches."""
        tracker = self._tracker
        for name, value in outputs:
            if value is _VARIABLE:
                return name
            if tracker.is_ignored(value):
                continue
            if tracker.holds([value]):
                return tracker.path_of(value)
            if id(value) in map(id, tracker.instances(type(value), refresh=True)):
                return name  # The loop has made it since the last snapshot.
        return None

    def _has_result_coming(self, stack: list[types.FrameType]) -> bool:
        """Says whether this is a thread of one of the loop's pools, with a result to compute."""
        for frame in stack:
            if frame.f_code.co_name == "_worker" and "executor_reference" in frame.f_locals:
                variables = frame.f_locals
                pool = variables["executor_reference"]()
                if not self._tracker.holds([pool]) or self._tracker.is_ignored(pool):
                    return False
                if (item := variables.get("work_item")) is None:
                    return not pool._work_queue.empty()
                return _returns_value(item.task[0] if hasattr(item, "task") else item.fn)
        return False


def _returns_value(function: Any) -> bool:
    code = getattr(getattr(function, "func", function), "__code__", None)
    if code is None:
        return True
    steps = list(dis.get_instructions(code))
    returned = [a for a, b in itertools.pairwise(steps) if b.opname == "RETURN_VALUE"]
    return any(each.opname != "LOAD_CONST" for each in returned)
