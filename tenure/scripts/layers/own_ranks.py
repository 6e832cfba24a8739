"""This layer has the run's consumers be the ranks that a script starts for itself.

Such a script first runs on a lone rank. Where it would start processes, it asks the supervisor for
that many ranks, and is run again with the launcher `SCRIPT`. Then only the *leader*, each host's
first rank, runs the script, and the others wait for its order:

| The script calls | The other ranks | The leader |
| --- | --- | --- |
| Lightning's launcher | Run the script, with the command that Lightning gives | Goes on |
| `mp.spawn` | Import the script as `__mp_main__`, and call the function | Does the same |
| The same, to fork | Run the script up to that call, silently, and call the function | Calls it |

So the leader is both the parent and its first child. It is the parent again when all have returned.
"""

import contextlib
import functools
import inspect
import multiprocessing
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import attrs
import torch
import torch.distributed as dist
import wrapt

from tenure.actors.runtime.startup import flush_output
from tenure.actors.template.code import importer
from tenure.data.generators import global_generators, preserved
from tenure.loop.group import PrivateGroup
from tenure.scripts import moments
from tenure.scripts.launchers import Launcher
from tenure.scripts.layers import distributed, entropy, start_up
from tenure.scripts.parcels import Borrowing, Lending, Parcel, Reply, is_shared_with_forks
from tenure.scripts.stage import Stage
from tenure.state import roots

_LIGHTNING_PACKAGES = [
    "lightning.fabric",
    "lightning.pytorch",
    "lightning_fabric",
    "pytorch_lightning",
]


@attrs.frozen
class _Surroundings:
    """What a new process inherits from its parent."""

    environment: dict[str, str]
    folder: str
    argv: list[str]
    path: list[str]

    @classmethod
    def here(cls) -> "_Surroundings":
        return cls(dict(os.environ), os.getcwd(), list(sys.argv), list(sys.path))

    def adopt(self) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update({k: v for k, v in self.environment.items() if os.environ.get(k) != v})
        os.chdir(self.folder)
        sys.argv, sys.path[:] = list(self.argv), self.path


@attrs.frozen
class _RunScript:
    """The order to run the whole script, and then to end."""

    surroundings: _Surroundings


@attrs.frozen
class _CallSpawned:
    """The order to call a function as a spawned child. The parcel has it, and its arguments."""

    surroundings: _Surroundings
    parcel: Parcel
    is_elastic: bool
    """Whether the function gets torchrun's environment, and not its rank as its first argument."""


@attrs.frozen
class _CallForked:
    """The order to run the script up to the call that forks, and to be one of those forks."""


class _ChildEnded(BaseException):
    """Unwinds the parent's part of the script in a rank that was only to be its fork."""


class OwnRanks:
    """One rank's part in the launches of a script, if it makes any."""

    current: ClassVar["OwnRanks | None"] = None

    def __init__(
        self,
        group: PrivateGroup,
        own_ranks: range,
        launcher: Launcher,
        run_main: Callable[[str], object],
    ) -> None:
        self._group, self._own_ranks, self._launcher = group, own_ranks, launcher
        self._run_main = run_main
        self._own_id = os.getpid()
        self._index = own_ranks.index(group.rank)
        self._reset_switches = roots.switches_put_back()
        self._are_others_idle = launcher is Launcher.SCRIPT and len(own_ranks) > 1
        self._is_child = self._has_trained = self._has_forked = False
        self._launches = 0
        self._streams: list[int] = []
        """Copies of the output's descriptors, while the real ones lead nowhere."""
        self._borrowed: Borrowing | None = None

    def run(self) -> None:
        """Runs the script, or does what the leader orders."""
        OwnRanks.current = self
        moments.training_found.append(self._on_training)
        moments.step_ending.append(self._refuse_shared_parameters)
        if self._are_others_idle and self._index:
            return self._follow()
        try:
            self._run_main("__main__")
        except SystemExit as exit:
            if not exit.code:
                self._dismiss()
            raise
        self._dismiss()

    def claims(self, count: int) -> bool:
        """Returns whether the run's ranks are to be the processes that the script is starting.

        If they could be, but the run has another number of them, this does not return.
        """
        if self._is_child or os.getpid() != self._own_id:
            return False
        fits = count == len(self._own_ranks)
        if self._launcher is Launcher.SCRIPT:
            if not fits and self._are_others_idle and not (self._launches or self._has_forked):
                self._require(count)  # An edit or another machine has changed the number.
            return fits and (self._are_others_idle or count == 1)
        if self._has_trained or dist.is_initialized():
            return False
        if count == self._group.ranks == 1:
            return True
        # Under torchrun's environment, only as many as --ranks has named are taken for its ranks.
        if fits or self._group.ranks == 1:
            self._require(count)
        return False

    def start_scripts(self, commands: Sequence[_Surroundings]) -> None:
        """Has each of the other ranks run the script again."""
        if not self.claims(len(commands) + 1):
            if self._has_trained:
                _stage().refuse(
                    f"the script starts {len(commands) + 1} ranks after it has trained with "
                    f"{len(self._own_ranks)}; give each of the two its own `tenure run`"
                )
            self._require(len(commands) + 1)
        self._are_others_idle = False
        for rank, surroundings in zip(self._own_ranks[1:], commands, strict=True):
            self._group.send(pickle.dumps(_RunScript(surroundings)), rank)

    def call(self, function: Any, arguments: Sequence[Any], method: str, is_elastic: bool) -> Any:
        """Calls the function on every rank of this host, and returns their results."""
        if method == "fork":
            return self._call_forked(function, arguments, is_elastic)
        lending = self._lend((function, arguments))
        order = _CallSpawned(_Surroundings.here(), lending.parcel, is_elastic)
        self._order(order)
        with self._as_parent_again():
            own = self._call_spawned(order)
        return self._collect(lending, own)

    def _follow(self) -> None:
        while order := pickle.loads(self._group.receive(self._own_ranks[0])):
            match order:
                case _RunScript():
                    self._is_child, self._are_others_idle = True, False
                    order.surroundings.adopt()
                    start_up.begin()
                    self._run_main("__main__")
                    return
                case _CallSpawned():
                    self._group.send(self._call_spawned(order), self._own_ranks[0])
                case _CallForked():
                    entropy.draw_as(self._own_ranks[0])
                    entropy.seed_globals()
                    self._silence()
                    with contextlib.suppress(_ChildEnded):
                        self._run_main("__main__")
                        self._speak()
                        raise RuntimeError(
                            "the script starts its ranks by fork, but did not come to that call "
                            "on every rank; have it spawn them instead"
                        )

    def _call_spawned(self, order: _CallSpawned) -> bytes:
        """Makes this process as good as a new one, calls the function, and returns the reply."""
        self._launches += 1
        order.surroundings.adopt()
        for name in importer.sources:
            sys.modules.pop(name, None)
        self._reset_switches()
        entropy.seed_globals("spawned", self._launches)
        with self._as_child(order.is_elastic) as leading:
            start_up.begin()
            process: Any = multiprocessing.current_process()
            process._inheriting = True  # A script with no `__main__` guard gets Python's error.
            self._run_main("__mp_main__")
            del process._inheriting
            borrowing = self._borrowed = Borrowing(order.parcel)
            function, arguments = borrowing.load()
            result = _result_of(function, *leading, *arguments)
        return pickle.dumps(borrowing.reply(result if order.is_elastic else None))

    def _call_forked(self, function: Any, arguments: Sequence[Any], is_elastic: bool) -> Any:
        if self._has_forked and len(self._own_ranks) > 1:
            _stage().refuse("the script forks its ranks a second time; have it spawn them instead")
        self._has_forked = True
        lending = self._lend([each for each in arguments if is_shared_with_forks(each)])
        borrowing = self._borrowed = Borrowing(lending.parcel)
        copies = iter(borrowing.load())
        arguments = [next(copies) if is_shared_with_forks(each) else each for each in arguments]
        if not self._index:
            self._order(_CallForked())
        self._speak()
        with self._as_parent_again(), self._as_child(is_elastic) as leading:
            entropy.draw_as(self._group.rank)
            entropy.seed_as_in_fork()
            result = _result_of(function, *leading, *arguments)
        reply = pickle.dumps(borrowing.reply(result if is_elastic else None))
        if not self._index:
            return self._collect(lending, reply)
        self._group.send(reply, self._own_ranks[0])
        self._silence()
        raise _ChildEnded

    def _lend(self, value: Any) -> Lending:
        try:
            return Lending(value)
        except (RuntimeError, pickle.PicklingError) as error:
            _stage().refuse(
                f"the ranks that the script starts cannot be given their arguments ({error}); pass "
                "values, and have the ranks talk through torch.distributed"
            )

    def _collect(self, lending: Lending, own: bytes) -> list[Any]:
        sys.modules["__mp_main__"] = sys.modules["__main__"]
        others = map(self._group.receive, self._own_ranks[1:])
        replies: list[Reply] = [pickle.loads(each) for each in (own, *others)]
        lending.apply(replies)
        return [each.result for each in replies]

    @contextlib.contextmanager
    def _as_child(self, is_elastic: bool) -> Iterator[tuple[int, ...]]:
        """Yields the arguments that come before the script's own."""
        if is_elastic:
            os.environ.update(distributed.torchruns_variables(self._group, self._own_ranks))
        self._is_child = True
        yield () if is_elastic else (self._index,)
        self._is_child, self._borrowed = False, None
        if dist.is_initialized():  # It would have ended with the child's process.
            dist.destroy_process_group()

    @contextlib.contextmanager
    def _as_parent_again(self) -> Iterator[None]:
        """Takes back what the block, as a child, has done to the process."""
        surroundings, put_back = _Surroundings.here(), roots.switches_put_back()
        names = {"__main__", *importer.sources} & sys.modules.keys()
        modules = {name: sys.modules[name] for name in names}
        with preserved(global_generators()):
            yield
        sys.modules.update(modules)
        put_back()
        surroundings.adopt()

    def _order(self, order: _CallSpawned | _CallForked | None) -> None:
        data = pickle.dumps(order)
        for rank in self._own_ranks[1:]:
            self._group.send(data, rank)

    def _dismiss(self) -> None:
        if self._are_others_idle:
            self._order(None)

    def _require(self, count: int) -> NoReturn:
        if self._group.rank:  # Rank 0 gets here too, and the supervisor then ends this process.
            self._group.receive(0)
        _stage().require_ranks(count)

    def _on_training(self) -> None:
        if self._are_others_idle and not self._is_child:
            if not _stage().step:  # The processes that the script has started only prepared.
                self._require(1)
            _stage().refuse(
                f"the run has trained on {self._group.ranks} ranks that the script started, and "
                "now trains outside them; give each of the two its own `tenure run`"
            )
        self._has_trained = True

    def _refuse_shared_parameters(self) -> None:
        borrowed, self._borrowed = self._borrowed, None
        if borrowed and len(self._own_ranks) > 1 and borrowed.has_changed_parameters():
            _stage().refuse(
                "the ranks update one model in shared memory, since it is among their arguments, "
                "and a restart could not repeat their race; make the model in the ranks' function"
            )

    def _silence(self) -> None:
        flush_output()
        self._streams = [os.dup(1), os.dup(2)]
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for number in (1, 2):
            os.dup2(nowhere, number)
        os.close(nowhere)

    def _speak(self) -> None:
        flush_output()
        for number, copy in enumerate(self._streams, 1):
            os.dup2(copy, number)
            os.close(copy)
        self._streams = []


def _stage() -> Stage:
    if (stage := moments.stage()) is None:
        raise RuntimeError("no script is running")
    return stage


def _result_of(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except SystemExit as exit:
        if exit.code:
            raise
    return None


def install() -> None:
    wrapt.register_post_import_hook(_wrap_spawn, "torch.multiprocessing.spawn")
    wrapt.register_post_import_hook(_wrap_elastic, "torch.distributed.launcher.api")
    for package in _LIGHTNING_PACKAGES:
        module = f"{package}.strategies.launchers.subprocess_script"
        wrapt.register_post_import_hook(_wrap_lightning, module)


def _wrap_spawn(module: Any) -> None:
    real = module.start_processes

    @functools.wraps(real)
    def start_processes(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(real).bind(*arguments, **options)
        call.apply_defaults()
        given, ranks = call.arguments, OwnRanks.current
        if not (ranks and ranks.claims(given["nprocs"])):
            return real(*arguments, **options)
        ranks.call(given["fn"], given["args"], given["start_method"], is_elastic=False)
        return None if given["join"] else module.ProcessContext([], [])

    module.start_processes = vars(torch.multiprocessing)["start_processes"] = start_processes


def _wrap_elastic(module: types.ModuleType) -> None:
    def launch(real: Any, launcher: Any, arguments: Any, options: Any) -> Any:
        config, function, ranks = launcher._config, launcher._entrypoint, OwnRanks.current
        if not (ranks and callable(function) and ranks.claims(config.nproc_per_node)):
            return real(*arguments, **options)
        return dict(enumerate(ranks.call(function, arguments, config.start_method, True)))

    wrapt.wrap_function_wrapper(module, "elastic_launch.__call__", launch)


def _wrap_lightning(module: Any) -> None:
    def call_children(real: Any, launcher: Any, arguments: Any, options: Any) -> None:
        if (ranks := OwnRanks.current) is None or launcher.num_processes == 1:
            return real(*arguments, **options)  # type: ignore[no-any-return]
        commands: list[_Surroundings] = []

        def note(command: Sequence[str], env: dict[str, str], cwd: str | None) -> None:
            argv = [sys.argv[0], *command[3:]] if command[1] == "-m" else list(command[1:])
            commands.append(_Surroundings(env, cwd or os.getcwd(), argv, list(sys.path)))

        subprocess, module.subprocess = module.subprocess, types.SimpleNamespace(Popen=note)
        try:
            real(*arguments, **options)
        finally:
            module.subprocess = subprocess
        launcher.procs.clear()
        ranks.start_scripts(commands)

    wrapt.wrap_function_wrapper(
        module, "_SubprocessScriptLauncher._call_children_scripts", call_children
    )
