"""This module imports one generation of the user's code, and records its source as it does so.

A module that a generation has seen once is never read from disk again, so a restart runs the code
that was running, whatever has been saved since. No `.pyc` is read or written, since a quick edit of
the same size would hit a stale one.
"""

import builtins
import importlib.util
import linecache
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

import attrs

from tenure.actors.template.script import Script
from tenure.files.rules import FileRules
from tenure.job import wording
from tenure.job.conventions import Conventions
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.job.origin import INSTALLED

_MOST_MISSES = 8


@attrs.frozen
class ModuleSource:
    """This is the text that one of the user's modules had when it was first imported."""

    module: str
    path: str
    text: bytes


@attrs.frozen
class Code:
    """A `Code` is all that a new process needs in order to import one generation of the job."""

    path: str
    name: str = "job"
    """The variable or function in the job file that gives the job."""
    args: tuple[str, ...] = ()
    """What the job file finds in `sys.argv`, after its own path."""
    sources: dict[str, ModuleSource] = attrs.Factory(dict)
    """The recorded modules by name. It grows when a running actor imports another."""
    aliases: tuple[str, ...] = ()
    """Earlier generations' names for the job module, which pickled objects may still use."""
    script: Script | None = None
    """What is known of the file, if it is a script that `tenure run` runs as `__main__`."""
    conventions: Conventions = attrs.Factory(Conventions)
    """The seeds that the run has fixed so far."""
    most_epoch_steps: int | None = None
    """How many steps an epoch is cut to, so that `tenure check` comes to the end of one."""
    files: FileRules = attrs.Factory(FileRules)
    """What the code may do to the user's files, and where their records are."""

    def main_source(self) -> ModuleSource:
        """Returns a script's own text: the recorded one, or else what the file has now."""
        if recorded := self.sources.get("__main__"):
            return recorded
        with open(self.path, "rb") as file:
            return ModuleSource("__main__", self.path, file.read())

    def first_folder(self) -> str:
        """Returns the folder that `python` would put first in `sys.path`."""
        return os.getcwd() if self.script and self.script.module else os.path.dirname(self.path)


class _RecordedLoader(SourceFileLoader):
    """Loads a module from its recorded text, and never from its file."""

    def __init__(self, source: ModuleSource) -> None:
        super().__init__(source.module, source.path)
        self._text = source.text

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._text)

    def get_code(self, fullname: str) -> CodeType:
        code = importer.compile(self._text, self.path)
        # With no time stamp in the entry, tracebacks keep these lines when the file changes.
        lines = self.get_source(fullname).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._text), None, lines, self.path)
        return code


def _compile(text: bytes, path: str) -> CodeType:
    return compile(text, path, "exec", dont_inherit=True)


class Importer:
    """The `Importer` is an import hook that records the user's modules, and loads the records.

    The user's modules are all the source files that are neither installed nor in the standard
    library. A process has one importer, which its forks inherit with the job in it.
    """

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self.on_new: Callable[[ModuleSource], None] = lambda source: None
        """Is called with each source as it is first recorded."""
        self.compile: Callable[[bytes, str], CodeType] = _compile
        """Compiles a module's text and path. `tenure run` puts its instrumenting here."""
        self.module = ""
        """The name under which the job file is imported."""
        self.job: Job | None = None
        self._modules_with_job: set[str] = set()
        """The modules that had been imported once the job was there."""
        self._misses: Counter[tuple[str, ...]] = Counter()
        """How often each module, with the folders that were searched, has not been found."""
        self._specs_given: dict[str, ModuleSpec] = {}
        self._names_with_job: dict[str, set[str]] = {}
        """The names that each of the user's modules had defined by then."""

    def can_import(self, module: str, name: str) -> bool:
        """Returns whether a process that has imported the job, and not run `train`, has a name.

        A pickle that refers to any other name could not be loaded after a restart.
        """
        if module in self._names_with_job:
            return name.partition(".")[0] in self._names_with_job[module]
        if self.job is None or module in self._modules_with_job or module in self.sources:
            return True
        return self._find_elsewhere(module.partition(".")[0], None) is not None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Answers Python's import system, and records a user's module that is new."""
        if getattr(self._specs_given.get(name), "_initializing", False):
            # It replaces itself with another module of its name, as `cv2` does.
            return self._find_elsewhere(name, path, target)
        if name not in self.sources:
            # Python searches again after us, and a library may try a missing import in every step.
            if self._misses[where := (name, *(path or sys.path))] >= _MOST_MISSES:
                return None
            spec = self._find_elsewhere(name, path, target)
            self._misses[where] += spec is None
            if spec is None or type(spec.loader) is not SourceFileLoader:
                return spec
            origin = spec.loader.path
            if origin.startswith(INSTALLED) or name.partition(".")[0] == "tenure":
                return spec
            self._record(name, origin)
        self._specs_given[name] = self._spec(name)
        return self._specs_given[name]

    def invalidate_caches(self) -> None:
        self._misses.clear()

    def load(self, code: Code) -> Job:
        """Returns the job, and imports it unless this process was forked with it in place."""
        self.sources.update(code.sources)
        if self.job is None:
            self._install(code)
            return self._adopt(_find_job(self._import(code), code))
        return self.job

    def prepare_script(self, code: Code) -> None:
        """Sets this process up as `python` would for the script, which `run_script` then runs."""
        self.sources.update(code.sources)
        self._install(code)
        self.module = "__main__"
        if self.module not in self.sources:
            self._record(self.module, code.path)

    def run_script(self, code: Code, name: str = "__main__") -> None:
        """Runs the script as the main module. A spawned process has another name for that."""
        if self.module != "__main__":
            self.prepare_script(code)
        source, module = self.sources["__main__"], ModuleType(name)
        module.__file__, module.__loader__ = source.path, _RecordedLoader(source)
        vars(module).update(__cached__=None, __builtins__=builtins)
        if code.script and code.script.module:  # Under `python FILE` the main module has no spec.
            spec = module.__spec__ = ModuleSpec(
                code.script.module, module.__loader__, origin=source.path
            )
            module.__package__ = spec.parent
            if spec.parent:
                importlib.import_module(spec.parent)
        sys.modules[name] = sys.modules["__main__"] = module
        exec(_RecordedLoader(source).get_code("__main__"), vars(module))

    def _adopt(self, job: Job) -> Job:
        """Takes this as the job, and notes what every process with the job has defined."""
        self.job, self._modules_with_job = job, set(sys.modules)
        imported = self._modules_with_job & self.sources.keys()
        self._names_with_job = {name: set(vars(sys.modules[name])) for name in imported}
        return job

    def _install(self, code: Code) -> None:
        """Puts this hook first, and sets `sys.path` and `sys.argv` as `python` would."""
        others = [finder for finder in sys.meta_path if finder is not self]
        sys.meta_path[:] = [self, *others]
        sys.path.insert(0, code.first_folder())
        sys.argv = [(code.script and code.script.as_typed) or code.path, *code.args]
        wording.use(is_script=code.script is not None)
        importlib.invalidate_caches()

    def _find_elsewhere(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Returns what Python would find without us."""
        for finder in sys.meta_path:
            is_other = finder is not self and hasattr(finder, "find_spec")
            if is_other and (spec := finder.find_spec(name, path, target)):
                return spec
        return None

    def _import(self, code: Code) -> ModuleType:
        """Imports the job file under its own name, unless that is taken or is no identifier."""
        stem = os.path.splitext(os.path.basename(code.path))[0]
        taken = stem in sys.modules or stem in sys.stdlib_module_names or not stem.isidentifier()
        self.module = "tenure_job" if taken else stem
        module = self._execute(code.path)
        for alias in code.aliases:
            sys.modules.setdefault(alias, module)
        return module

    def _execute(self, path: str) -> ModuleType:
        if self.module not in self.sources:
            self._record(self.module, path)
        module = sys.modules[self.module] = importlib.util.module_from_spec(self._spec(self.module))
        _RecordedLoader(self.sources[self.module]).exec_module(module)
        return module

    def _record(self, name: str, path: str) -> None:
        with open(path, "rb") as file:
            self.sources[name] = ModuleSource(name, path, file.read())
        self.on_new(self.sources[name])

    def _spec(self, name: str) -> ModuleSpec:
        source = self.sources[name]
        spec = importlib.util.spec_from_file_location(
            name, source.path, loader=_RecordedLoader(source)
        )
        if spec is None:
            raise ImportError(f"cannot import {source.path}")
        return spec


def _find_job(module: ModuleType, code: Code) -> Job:
    """Returns the job that `code.name` names or makes, or raises a `JobError` with a hint."""
    found = getattr(module, code.name, None)
    if found is None:
        others = [name for name, value in vars(module).items() if isinstance(value, Job)]
        hint = f"{code.path}:{others[0]}" if others else f"`{code.name} = tenure.Job(...)`"
        raise JobError(f"{code.path} has no job called {code.name!r}; try {hint}")
    job = found() if callable(found) else found
    if not isinstance(job, Job):
        raise JobError(
            f"{code.name!r} in {code.path} must be a tenure.Job or a function that returns one, "
            f"but it gives {type(job).__name__}"
        )
    return job


importer = Importer()
