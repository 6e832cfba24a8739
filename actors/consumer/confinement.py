"""This module keeps a standby that nobody has asked for from acting outside its process.

Such a standby runs the job's set-up and a step beside the training, which the plain program would
not. Its writes to the user's files go to a scratch folder. Before any other act that could be seen
from outside, it is ended: a connection, a new process, a signal, a lock, or a write that the
scratch folder does not take. What compiled code does cannot be seen, so it is also ended if it has
a compiled library that is not known to keep to itself.

Three kinds of act are let through, since they only fill caches: those of a library's import, of
torch's compiler, and of a library that fetches a pretrained model.

Functions are replaced, and put back at the takeover. An audit hook could not be removed, and would
slow down every snapshot of the consumer that the standby becomes.
"""

import ctypes
import fcntl
import functools
import importlib.machinery
import linecache
import os
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch.autograd.profiler

from tenure.actors.runtime.errors import is_ours
from tenure.files.interception import Interception, is_transparent
from tenure.files.open_files import open_files
from tenure.job.origin import INSTALLED, is_users

_OUTSIDE_CALLS: dict[Any, tuple[str, ...]] = {
    os: (
        *("fork", "forkpty", "posix_spawn", "posix_spawnp", "system", "execv", "execve"),
        *("kill", "killpg"),
    ),
    fcntl: ("flock", "lockf"),
    socket.socket: ("connect", "connect_ex", "bind", "sendto", "sendmsg"),
    subprocess.Popen: ("__init__",),
    ctypes.CDLL: ("__init__",),
    torch: ("from_file",),
    torch.autograd.profiler.profile: ("export_chrome_trace",),
}
_CACHING_MODULES = (
    *("importlib._bootstrap", "torch._dynamo", "torch._inductor", "torch._functorch"),
    *("torch.cuda.", "triton."),
)
_CALLS_COMPILED_CODE = "torch._dynamo.eval_frame"
_FETCHING_FUNCTIONS = {
    *("from_pretrained", "hf_hub_download", "snapshot_download", "load_state_dict_from_url")
}
_HARMLESS_FILES = ("/dev/null", "/dev/stdout", "/dev/stderr")
# The compiled code of these packages opens no connection, and writes only files that we redirect.
_KNOWN_PACKAGES = {
    *("torch", "functorch", "triton", "nvidia", "cuda", "flash_attn"),
    *("numpy", "scipy", "sklearn", "scikit_learn", "pandas", "PIL", "pillow"),
    *("tokenizers", "safetensors", "regex", "yaml", "markupsafe", "charset_normalizer"),
    *("kernels", "pydantic_core", "psutil", "wrapt", "xxhash"),
}
_SYSTEM_LIBRARIES = ("/lib/", "/lib64/", "/usr/", f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/")
_DRIVER_LIBRARIES = ("libcuda", "libnvidia", "libnccl")
_INHERITED = object()


class Confinement:
    """From `begin` until `lift`, it calls `end` with the reason just before any such act."""

    def __init__(self, end: Callable[[str], NoReturn]) -> None:
        self._end = end
        self._is_on = False
        self._replaced: list[tuple[Any, str, Any]] = []
        """The owner, the name and the earlier value of each function that has been replaced."""

    def begin(self) -> None:
        if open_files.has_imported_channel:
            self._end("the job's import has left a connection, a pipe or a device open")
        for path in _loaded_libraries():
            self._check_library(path)
        for path in (vars(module)["__file__"] for module in _users_modules()):
            # That is a class, which we cannot replace, and its writes miss the scratch folder.
            if any("FileIO" in line for line in linecache.getlines(path)):
                self._end(f"{path} may write through io.FileIO")
        self._is_on = True
        Interception.on_exempt_change = self._on_exempt_change
        loader = importlib.machinery.ExtensionFileLoader
        self._replace(loader, "create_module", lambda _, spec: self._check_library(spec.origin))
        for owner, names in _OUTSIDE_CALLS.items():
            for name in names:
                act = f"calls {owner.__name__}.{name}".removesuffix(".__init__")
                self._replace(owner, name, functools.partial(self._on_call, act))

    def lift(self) -> None:
        self._is_on, Interception.on_exempt_change = False, None
        while self._replaced:
            owner, name, earlier = self._replaced.pop()
            if earlier is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, earlier)

    def _replace(self, owner: Any, name: str, check: Callable[..., None]) -> None:
        """Has `check` see each call first, also where the job has imported the function itself."""
        real = getattr(owner, name)

        @functools.wraps(real)
        def checked(*arguments: Any, **named: Any) -> Any:
            if self._is_on:
                check(*arguments, **named)
            return real(*arguments, **named)

        places = [(owner, name)]
        for module in _users_modules():
            places += [(module, key) for key, value in vars(module).items() if value is real]
        for place, key in places:
            self._replaced.append((place, key, vars(place).get(key, _INHERITED)))
            setattr(place, key, checked)

    def _on_call(self, act: str, /, *arguments: Any, **named: Any) -> None:
        if not _is_let_through(sys._getframe()):
            self._end(f"the job {act}")

    def _on_exempt_change(self, path: str) -> None:
        if path not in _HARMLESS_FILES and not _is_let_through(sys._getframe()):
            self._end(f"the job changes {path}")

    def _check_library(self, path: str) -> None:
        if not _is_known(path):
            self._end(f"the job has loaded {path}, whose acts cannot be seen")


def _is_let_through(innermost: FrameType) -> bool:
    """Says whether this stack is Tenure's own call, or that of a library which fills a cache."""
    is_first = True
    for frame, _ in traceback.walk_stack(innermost):
        filename, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if is_transparent(filename):
            continue
        if is_users(filename):
            return False
        if module.startswith(_CACHING_MODULES) and module != _CALLS_COMPILED_CODE:
            return True
        if is_ours(filename):
            return is_first
        if frame.f_code.co_name in _FETCHING_FUNCTIONS:
            return True
        is_first = False
    return False


def _is_known(path: str) -> bool:
    """Says whether a compiled library is Python's, the system's, a kernel or a known package's."""
    if folder := max(filter(path.startswith, INSTALLED), key=len, default=""):
        package = path.removeprefix(folder).split("/")[0].removesuffix(".libs")
        # Code that mypyc has compiled calls Python's own functions, which we see.
        return package in _KNOWN_PACKAGES or package == "lib-dynload" or "__mypyc." in package
    is_driver = os.path.basename(path).startswith(_DRIVER_LIBRARIES)
    return is_driver or path.startswith((*_SYSTEM_LIBRARIES, *Interception.exempt))


def _loaded_libraries() -> set[str]:
    """Returns the files from which this process runs machine code."""
    lines = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return {each[5] for each in lines if "x" in each[1] and len(each) > 5 and ".so" in each[5]}


def _users_modules() -> list[Any]:
    """It reads no attribute, since a module that is lazy would import something for that."""
    modules = (each for each in list(sys.modules.values()) if type(each) is type(sys))
    return [each for each in modules if is_users(vars(each).get("__file__"))]
