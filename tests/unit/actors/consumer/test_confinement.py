"""A standby that nobody has asked for is ended before it can act outside its process."""

import ctypes
import importlib.machinery
import os
import socket
import subprocess
import sys
from os import system

import pytest

from tenure.actors.consumer import confinement
from tenure.files.disk import WRITING, Disk
from tenure.files.interception import Interception, interception
from tenure.files.open_files import OpenFiles
from tenure.job.origin import INSTALLED


class Ended(Exception):
    pass


def end(reason):
    raise Ended(reason)


@pytest.fixture
def confined(monkeypatch, tmp_path):
    monkeypatch.setattr(confinement, "_loaded_libraries", set)  # Those of the other tests.
    monkeypatch.setattr(confinement, "open_files", OpenFiles())
    monkeypatch.setattr(confinement, "_users_modules", lambda: [sys.modules[__name__]])
    monkeypatch.setattr(Interception, "exempt", (f"{tmp_path}/cache/",))
    monkeypatch.chdir(tmp_path)
    each = confinement.Confinement(end)
    each.begin()
    yield each
    each.lift()


def bind():
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("made")


def in_a_library(name, module="library"):
    """Returns a function of an installed library, which calls its argument."""
    scope = {"__name__": module}
    exec(compile(f"def {name}(f, *a): return f(*a)", f"{INSTALLED[0]}library.py", "exec"), scope)
    return scope[name]


@pytest.mark.parametrize(
    "act",
    [
        bind,
        lambda: subprocess.run(["touch", "made"]),
        lambda: system("touch made"),
        lambda: in_a_library("upload")(os.system, "touch made"),
        lambda: in_a_library("from_pretrained")(bind),  # A library calls the user's code back.
        lambda: in_a_library("_fn", "torch._dynamo.eval_frame")(os.system, "touch made"),
    ],
)
def test_an_act_is_stopped_until_the_takeover(confined, act):
    with pytest.raises(Ended, match="the job calls"):
        act()
    assert not os.path.exists("made")
    confined.lift()
    act()
    assert os.path.exists("made") and "bind" not in vars(socket.socket)


@pytest.mark.parametrize("caller", [("from_pretrained",), ("build", "torch._inductor.cpp_builder")])
def test_a_library_may_fill_its_cache(confined, caller):
    assert in_a_library(*caller)(os.system, "true") == 0


def test_a_write_that_the_scratch_folder_does_not_take_is_stopped(confined, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Interception, "disk", Disk())
        assert interception.place("log", WRITING) == "log"
        assert interception.place("cache/data") == "cache/data"
        with pytest.raises(Ended, match=r"changes .*cache/data"):
            interception.place("cache/data", WRITING)


def test_compiled_code_of_an_unknown_package_is_not_loaded(confined):
    path = f"{INSTALLED[0]}database/_client.so"
    loader = importlib.machinery.ExtensionFileLoader("_client", path)
    with pytest.raises(Ended, match="cannot be seen"):
        loader.create_module(importlib.machinery.ModuleSpec("_client", loader, origin=path))
    with pytest.raises(Ended, match="CDLL"):
        ctypes.CDLL(None)
    assert confinement._is_known(sys.modules["torch._C"].__file__)


def test_a_job_whose_import_has_left_a_pipe_open_is_not_run(confined):
    confined.lift()
    reader, writer = os.pipe()
    confinement.open_files.on_imported([writer])
    os.close(reader)
    os.close(writer)
    with pytest.raises(Ended, match="import has left"):
        confined.begin()


def test_code_that_may_write_past_the_scratch_folder_is_not_run(confined, monkeypatch, tmp_path):
    confined.lift()
    module = type(sys)("raw")
    module.__file__ = str(tmp_path / "raw.py")
    (tmp_path / "raw.py").write_text("from io import File" + "IO")
    monkeypatch.setattr(confinement, "_users_modules", lambda: [module])
    with pytest.raises(Ended, match=r"raw\.py may write"):
        confined.begin()
