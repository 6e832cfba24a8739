"""This module sends the calls that a process makes on files through a `Disk`.

An audit hook would see most of those calls, but could not send them elsewhere. So the functions
themselves are replaced: `open`, those of `os` on which `pathlib`, `shutil` and `tempfile` are
built, and those of the libraries that open files in compiled code (`native`). While no `Disk` is
in use, a replacement only calls the real function.

Three kinds of call are left alone: those that Tenure itself makes, which includes the layers' own;
those on the system's folders and on libraries' caches; and those on the files that `tempfile` makes
in the temporary folder.
"""

import builtins
import bz2
import contextlib
import functools
import io
import os
import pkgutil
import shutil
import stat
import sys
import sysconfig
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tenure.actors.runtime.errors import is_ours
from tenure.files.disk import REPLACING, WRITING, Disk, is_within
from tenure.files.open_files import open_files
from tenure.job.origin import INSTALLED

_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/run", "/var/run", "/usr/lib", "/usr/share")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "MPLCONFIGDIR",
    "PYTHONPYCACHEPREFIX",
)
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_GO_BETWEENS = (
    "/consumer/confinement.py",
    "/files/interception.py",
    "/files/native.py",
    "/layers/tensorboard.py",
    "/savers/files.py",
)
"""Tenure's modules that open files for the user's code."""
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class StandIn:
    """Stands in for a function that is written in C, and hands each call and that function on.

    Unlike a Python function it does not become a method when a class holds it, and it is pickled
    by the name of the function that it replaces.
    """

    def __init__(self, module: Any, name: str, handler: Callable[..., Any]) -> None:
        self.real = getattr(module, name)
        self._call = functools.partial(handler, self.real)
        functools.update_wrapper(self, self.real, updated=())
        self._name = f"{module.__name__}:{name}"

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._call(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


class Interception(threading.local):
    """Decides which calls go to the `Disk`. Only `is_paused` differs from thread to thread."""

    disk: Disk | None = None
    sees_reads = False
    exempt: tuple[str, ...] = ()
    """The beginnings of the paths that are left alone."""
    stores: tuple[str, ...] = ()
    """Those among them that `leave_alone` has added."""
    temporary: set[str] = set()  # noqa: RUF012 (All threads share it.)
    on_exempt_change: Callable[[str], None] | None = None
    """It is told of each exempt path, just before that is written, removed or renamed."""
    is_paused = False

    @classmethod
    def use(cls, disk: Disk | None, *, sees_reads: bool = True) -> None:
        cls.disk, cls.sees_reads = disk, sees_reads and disk is not None

    @classmethod
    def exempt_libraries(cls, run_folder: str) -> None:
        """Works out which folders are the system's and the libraries'."""
        named = (os.environ.get(name) for name in _CACHE_VARIABLES)
        others = (*_SYSTEM_FOLDERS, *(os.path.abspath(each) for each in named if each))
        starts = [os.path.join(folder, "") for folder in others]
        temporary = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
        starts += [os.path.expanduser("~/."), os.path.join(temporary, "torchinductor_")]
        # A project may lie inside one of those, and then its files are the user's all the same.
        homes = os.path.join(os.getcwd(), ""), run_folder
        starts = [start for start in starts if not any(each.startswith(start) for each in homes)]
        cls.exempt = (*starts, *INSTALLED, *cls.stores)

    @classmethod
    def leave_alone(cls, start: str) -> None:
        """Exempts the paths that begin like this, in which a tracker keeps what it has received."""
        if start not in cls.stores:
            cls.stores += (start,)
            cls.exempt += (start,)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves this thread's calls alone, for a library that works on Tenure's behalf."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def route(
        self, given: Any, dir_fd: int | None = None, *, changes: bool = False
    ) -> tuple[Disk, str] | None:
        """Returns the disk and the path for an argument of a call, or None to leave it alone."""
        disk = self.disk
        if disk is None or self.is_paused or not isinstance(given, str | bytes | os.PathLike):
            return None
        on_change = Interception.on_exempt_change if changes else None
        if not (path := os.fsdecode(given)) or (path.startswith(self.exempt) and not on_change):
            return None
        if _is_tenures_call():
            return None
        if dir_fd is not None and not os.path.isabs(path):
            path = os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), path)
        before, is_up, after = path.rpartition("/../")
        if is_up:  # What is above a link is not what its name suggests.
            path = os.path.join(_unseen_realpath(f"{before}/.."), after)
        path = disk.path_of(os.path.abspath(path))
        is_exempt = f"{path}/".startswith(self.exempt) or "/__pycache__" in path
        if is_exempt and on_change:
            on_change(path)
        if is_exempt or any(is_within(path, each) for each in tuple(self.temporary)):
            return None
        return disk, path

    def place(self, given: Any, flags: int = os.O_RDONLY, dir_fd: int | None = None) -> Any:
        """Returns what to open with these flags, in the place of the path that was given."""
        return self.locate(given, flags, dir_fd)[0]

    def locate(self, given: Any, flags: int, dir_fd: int | None) -> tuple[Any, str | None]:
        """Returns what `place` does, and the absolute place unless the call is left alone."""
        if not (flags & WRITING or self.sees_reads) or flags & os.O_TMPFILE == os.O_TMPFILE:
            return given, None
        if (routed := self.route(given, dir_fd, changes=bool(flags & WRITING))) is None:
            return given, None
        disk, path = routed
        with _errors_name(given):
            place = disk.write(path, flags) if flags & WRITING else disk.read(path)
        return _unless_same(place, path, given), place


interception = Interception()


@functools.cache
def is_transparent(filename: str) -> bool:
    """Whether code in this file acts for whoever has called it."""
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    is_frozen = filename.startswith("<frozen") and not is_ours(filename)
    return is_standard or is_frozen or (is_ours(filename) and filename.endswith(_GO_BETWEENS))


def _is_tenures_call() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and is_transparent(frame.f_code.co_filename):
        frame = frame.f_back
    return is_ours(frame.f_code.co_filename) and not is_transparent(frame.f_code.co_filename)


def _unseen_realpath(path: str) -> str:
    with interception.paused():
        return os.path.realpath(path)


def _is_made_by_tempfile(given: Any) -> bool:
    """Notes a file or a folder that `tempfile` is making in the temporary folder, if it is one."""
    if not isinstance(given, str) or os.path.dirname(given) != tempfile.tempdir:
        return False
    if sys._getframe(3).f_globals is not vars(tempfile):
        return False
    known = Interception.temporary
    known -= {path for path in tuple(known) if not os.path.lexists(path)}
    known.add(given)
    return True


def _unless_same(place: str, path: str, given: Any) -> Any:
    """Keeps the caller's own words where they lead to the same file."""
    return given if place == path and os.path.abspath(os.fsdecode(given)) == path else place


@contextlib.contextmanager
def _errors_name(given: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = os.fspath(given) if isinstance(given, os.PathLike) else given
        raise


def _open(real: Any, file: Any, mode: str = "r", *options: Any, **named: Any) -> Any:
    is_reading = mode in ("r", "rb", "rt")
    if Interception.disk is None or (is_reading and not Interception.sees_reads):
        return real(file, mode, *options, **named)
    if len(options) < 6 and named.get("opener") is None:  # Any other opener calls `os.open` too.
        named["opener"] = _opener
    opened = real(file, mode, *options, **named)
    if not is_reading:
        open_files.on_opened(opened)
    return opened


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _os_open(real: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> Any:
    if Interception.disk is None or (flags & os.O_EXCL and _is_made_by_tempfile(path)):
        return real(path, flags, mode, dir_fd=dir_fd)
    target, place = interception.locate(path, flags, dir_fd)
    with _errors_name(path):
        descriptor = real(target, flags, mode, dir_fd=dir_fd)
    if place and flags & WRITING:
        open_files.on_descriptor(descriptor, place, flags)
    return descriptor


def _ask(real: Any, path: Any, *arguments: Any, **named: Any) -> Any:
    """Stands for `os.stat` and the like, which change nothing."""
    if not Interception.sees_reads or not (routed := interception.route(path, named.get("dir_fd"))):
        return real(path, *arguments, **named)
    disk, wanted = routed
    with _errors_name(path):
        return real(_unless_same(disk.find(wanted), wanted, path), *arguments, **named)


def _access(real: Any, path: Any, *arguments: Any, **named: Any) -> Any:
    try:
        return _ask(real, path, *arguments, **named)
    except FileNotFoundError:
        return False


def _adjust(real: Any, path: Any, *arguments: Any, **named: Any) -> Any:
    """Stands for `os.chmod` and the like, which change only what is known about a file."""
    if not Interception.sees_reads or not (routed := interception.route(path, named.get("dir_fd"))):
        return real(path, *arguments, **named)
    disk, wanted = routed
    with _errors_name(path):
        disk.find(wanted)
        return real(_unless_same(disk.adjust(wanted), wanted, path), *arguments, **named)


def _truncate(real: Any, path: Any, length: int) -> Any:
    return real(interception.place(path, os.O_RDWR), length)


def _mkdir(real: Any, path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> Any:
    is_left_alone = Interception.disk is None or _is_made_by_tempfile(path)
    if is_left_alone or not (routed := interception.route(path, dir_fd)):
        return real(path, mode, dir_fd=dir_fd)
    with _errors_name(path):
        return routed[0].mkdir(routed[1], mode)


def _remove(method: str, real: Any, path: Any, *, dir_fd: Any = None) -> Any:
    if not (routed := interception.route(path, dir_fd, changes=True)):
        return real(path, dir_fd=dir_fd)
    with _errors_name(path):
        return getattr(routed[0], method)(routed[1])


def _rename(
    real: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
) -> Any:
    source = interception.route(src, src_dir_fd, changes=True)
    target = interception.route(dst, dst_dir_fd, changes=True)
    if not (either := source or target):
        return real(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
    disk = either[0]
    if source and target:
        with _errors_name(src):
            return disk.rename(source[1], target[1])
    if target:  # It comes from a temporary file or from a cache.
        place = _unless_same(disk.write(target[1], REPLACING), target[1], dst)
        if place is dst:
            return real(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
        with interception.paused():
            shutil.move(src, place)
        return None
    place = disk.write(either[1], os.O_RDWR)
    if place == either[1]:
        return real(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
    (shutil.copytree if os.path.isdir(src) else shutil.copy2)(src, dst)
    return (shutil.rmtree if os.path.isdir(src) else os.unlink)(src)


def _symlink(real: Any, src: Any, dst: Any, *arguments: Any, **named: Any) -> Any:
    return real(src, interception.place(dst, _NEW, named.get("dir_fd")), *arguments, **named)


def _link(real: Any, src: Any, dst: Any, **named: Any) -> Any:
    source = interception.place(src, os.O_RDONLY, named.get("src_dir_fd"))
    if (target := interception.place(dst, _NEW, named.get("dst_dir_fd"))) is dst:
        return real(source, dst, **named)
    with interception.paused():  # A write through a link would reach the real file.
        if os.path.lexists(target):
            return real(source, target)  # This raises the right error.
        shutil.copy2(source, target)
    return None


def _folder_of(given: Any) -> tuple[Disk, str] | None:
    """Routes the argument of `listdir` or `scandir`, which may be an open folder."""
    if not Interception.sees_reads:
        return None
    if isinstance(given, int):
        return interception.route(".", given)
    return interception.route("." if given is None else given)


def _listdir(real: Any, path: Any = None) -> Any:
    if not (routed := _folder_of(path)):
        return real(path)
    with _errors_name(path):
        names = routed[0].names(routed[1])
    return list(map(os.fsencode, names)) if isinstance(path, bytes) else names


def _scandir(real: Any, path: Any = None) -> Any:
    if not (routed := _folder_of(path)):
        return real(path)
    disk, folder = routed
    names = _listdir(real, path)
    given = "" if isinstance(path, int) else os.fspath("." if path is None else path)
    entries: dict[Any, Any] = {}
    if disk.is_plain(folder):  # The real entries know their kinds, which saves a call for each.
        with contextlib.suppress(OSError), real(path) as found:
            entries = {entry.name: entry for entry in found}
    return _Scan(entries.get(name) or _FolderEntry(given, folder, name) for name in names)


class _Scan:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Scan":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Scan":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _FolderEntry:
    """An `os.DirEntry` for a file that may lie somewhere else than its path says."""

    def __init__(self, given: Any, folder: str, name: Any) -> None:
        self.name = name
        self.path = os.path.join(given, name)
        self._absolute = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


_OS_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("stat", "lstat", "readlink", "chdir", "listxattr", "getxattr"), _ask),
    **dict.fromkeys(("chmod", "chown", "lchown", "utime", "setxattr", "removexattr"), _adjust),
    **dict.fromkeys(("remove", "unlink"), functools.partial(_remove, "remove")),
    **dict.fromkeys(("rename", "replace"), _rename),
    "rmdir": functools.partial(_remove, "rmdir"),
    "open": _os_open,
    "access": _access,
    "truncate": _truncate,
    "mkdir": _mkdir,
    "symlink": _symlink,
    "link": _link,
    "listdir": _listdir,
    "scandir": _scandir,
}


@functools.cache
def install() -> StandIn:
    """Replaces the functions for good, and returns the new `open`."""
    abilities = os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks
    for name, handler in _OS_HANDLERS.items():
        replacement = StandIn(os, name, handler)
        setattr(os, name, replacement)
        for able in (*abilities, os.supports_effective_ids):
            if replacement.real in able:
                able.add(replacement)
    opening = StandIn(io, "open", _open)
    # The last two have taken `open` under names of their own.
    for module, name in (
        (builtins, "open"),
        (io, "open"),
        (tarfile, "bltn_open"),
        (bz2, "_builtin_open"),
    ):
        setattr(module, name, opening)
    # In Python 3.13 `pathlib` globs through a class that holds the functions that it found.
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)
    for name in ("scandir", "lstat"):
        if getattr(globber, name, None) is getattr(os, name).real:
            setattr(globber, name, getattr(os, name))
    return opening
