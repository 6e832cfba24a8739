"""One generation of the user's code: imported from source, and recorded as it is imported.

A module that a generation has seen once is never read from disk again, so a restart runs the code
that was running, whatever has been saved since. No `.pyc` is read or written, since a quick edit of
the same size would hit a stale one.
"""

import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

import attrs

from tenure.actors.template.script import Script
from tenure.job.conventions import Conventions
from tenure.job.declaration import Job
from tenure.job.errors import JobError
from tenure.job.origin import INSTALLED


@attrs.frozen
class ModuleSource:
    module: str
    path: str
    text: bytes


@attrs.frozen
class Code:
    path: str
    name: str = "job"
    args: tuple[str, ...] = ()
    sources: dict[str, ModuleSource] = attrs.Factory(dict)
    """By module name. It grows when a running actor imports another of the user's modules."""
    aliases: tuple[str, ...] = ()
    """Earlier generations' names for the job module, which pickled objects may still use."""
    script: Script | None = None
    """For a file that `tenure run` runs as `__main__`."""
    conventions: Conventions = attrs.Factory(Conventions)
    """The run's, as far as they are known."""


class _Loader(SourceFileLoader):
    def __init__(self, source: ModuleSource) -> None:
        super().__init__(source.module, source.path)
        self._text = source.text

    def get_code(self, fullname: str) -> CodeType:
        code = compile(self._text, self.path, "exec", dont_inherit=True)
        # With no time stamp in the entry, tracebacks keep these lines when the file changes.
        lines = importlib.util.decode_source(self._text).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._text), None, lines, self.path)
        return code


class Importer:
    """Finds the user's modules: all that are neither installed nor in the standard library."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self.on_new: Callable[[ModuleSource], None] = lambda source: None
        self.module = ""
        self.job: Job | None = None
        self._loaded: set[str] = set()
        self._served: dict[str, ModuleSpec] = {}
        self._defined: dict[str, set[str]] = {}

    def can_import(self, module: str, name: str) -> bool:
        """Whether a process that has imported the job, and has not run `train`, would find it."""
        if module in self._defined:
            return name.partition(".")[0] in self._defined[module]
        if self.job is None or module in self._loaded or module in self.sources:
            return True
        return self._find_elsewhere(module.partition(".")[0], None) is not None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if getattr(self._served.get(name), "_initializing", False):
            # It replaces itself with another module of its name, as `cv2` does.
            return self._find_elsewhere(name, path, target)
        if name not in self.sources:
            spec = self._find_elsewhere(name, path, target)
            if spec is None or type(spec.loader) is not SourceFileLoader:
                return spec
            origin = spec.loader.path
            if origin.startswith(INSTALLED) or name.partition(".")[0] == "tenure":
                return spec
            self._record(name, origin)
        self._served[name] = self._spec(name)
        return self._served[name]

    def load(self, code: Code) -> Job:
        """The generation's job. It is imported unless the process was forked with it in place."""
        self.sources.update(code.sources)
        if self.job is None:
            self._settle_in(code)
            return self.adopt(_find_job(self._import(code), code))
        return self.job

    def run_script(self, code: Code) -> None:
        self.sources.update(code.sources)
        self._settle_in(code)
        self.module = "__main__"
        self._execute(code.path)

    def adopt(self, job: Job) -> Job:
        """What is defined by now, every process of the generation has."""
        self.job, self._loaded = job, set(sys.modules)
        imported = self._loaded & self.sources.keys()
        self._defined = {name: set(vars(sys.modules[name])) for name in imported}
        return job

    def _settle_in(self, code: Code) -> None:
        sys.meta_path[:] = self, *(finder for finder in sys.meta_path if finder is not self)
        sys.path.insert(0, os.path.dirname(code.path))
        sys.argv = [code.path, *code.args]
        importlib.invalidate_caches()

    def _find_elsewhere(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        found = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        return next(filter(None, found), None)

    def _import(self, code: Code) -> ModuleType:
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
        if self.module == "__main__":
            module.__spec__ = None  # As under `python`. Hydra finds its configs by that.
        _Loader(self.sources[self.module]).exec_module(module)
        return module

    def _record(self, name: str, path: str) -> None:
        with open(path, "rb") as file:
            self.sources[name] = ModuleSource(name, path, file.read())
        self.on_new(self.sources[name])

    def _spec(self, name: str) -> ModuleSpec:
        source = self.sources[name]
        spec = importlib.util.spec_from_file_location(name, source.path, loader=_Loader(source))
        if spec is None:
            raise ImportError(f"cannot import {source.path}")
        return spec


def _find_job(module: ModuleType, code: Code) -> Job:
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
