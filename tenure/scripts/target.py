"""This module finds what `tenure run` is to run: a file, a module or a console script.

The command line uses it, so it imports neither torch nor any of the user's packages.
"""

import importlib.machinery
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import attrs

from tenure.actors.template.code import Code
from tenure.actors.template.script import Script
from tenure.job.conventions import Conventions
from tenure.job.errors import JobError
from tenure.scripts import launchers


def find_script(target: str, args: tuple[str, ...], *, is_module: bool) -> Code:
    """Returns the code for `python TARGET`, for `python -m TARGET`, or for the command `TARGET`."""
    if is_module:
        module, path = _find_module(target)
        script = Script(module=module)
    else:
        path = _find_file(target)
        script = Script(as_typed=path)
    conventions = Conventions.for_new_script()
    return Code(os.path.realpath(path), args=args, script=script, conventions=conventions)


def with_launcher(
    code: Code, ranks: int | None, config: Path | None
) -> tuple[Code, int | None, str]:
    """Adds the launcher that Tenure stands in for. Also returns its ranks and a note, if any."""
    chosen = launchers.choose(code.main_source().text.decode(errors="replace"), ranks, config)
    script = attrs.evolve(
        code.script or Script(), launcher=chosen.launcher.value, variables=chosen.variables
    )
    is_plain = chosen == launchers.LauncherChoice(launchers.Launcher.PYTHON, 1)
    return attrs.evolve(code, script=script), None if is_plain else chosen.ranks, chosen.note


def _find_file(target: str) -> str:
    if os.path.isfile(target):
        return target
    if os.path.isfile(main := os.path.join(target, "__main__.py")):
        return main
    if command := shutil.which(target):
        with open(command, "rb") as file:
            head = file.read(512)
        if head.startswith(b"#!") and b"python" in head:
            return command
        raise JobError(
            f"the command {command} is not a Python script; give `tenure run` the script that it "
            "starts"
        )
    if os.path.isdir(target):
        raise JobError(f"{target} is a folder; name the script in it that trains")
    raise JobError(f"there is no script {target}")


def _find_module(name: str) -> tuple[str, str]:
    """Returns the module that `-m` would run, such as a package's `__main__`, and its file."""
    top, *parts = name.split(".")
    finder = importlib.machinery.PathFinder
    spec = finder.find_spec(top, [os.getcwd(), *sys.path]) if top.isidentifier() else None
    if spec is None and top.isidentifier():  # An editable installation may have its own finder.
        spec = importlib.util.find_spec(top)
    for part in parts:
        spec = spec and finder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec and spec.submodule_search_locations is not None:
        return _find_module(f"{name}.__main__")
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise JobError(
            f"there is no module {name} in this folder, or installed for {sys.executable}"
        )
    return name, str(spec.origin)
