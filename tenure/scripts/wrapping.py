"""This module wraps a framework's functions, and checks that it has those that an adapter needs."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import wrapt

from tenure.scripts.role import Role


@attrs.frozen
class Call:
    """One call of a wrapped function. Calling it goes on to the function, with any changes."""

    function: Callable[..., Any]
    owner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, **changes: Any) -> Any:
        if not changes:
            return self.function(*self.args, **self.kwargs)
        bound = self._bound()
        bound.arguments.update(changes)
        return self.function(*bound.args, **bound.kwargs)

    def __getitem__(self, name: str) -> Any:
        return self._bound().arguments[name]

    def _bound(self) -> inspect.BoundArguments:
        bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound


def wrap(root: Any, name: str, wrapper: Callable[[Any, Call], Any]) -> None:
    """`wrapper(role, call)` stands in for a module's or class's function, if it has that."""

    def dispatch(function: Any, owner: Any, args: Any, kwargs: Any) -> Any:
        call = Call(function, owner, args, kwargs)
        return wrapper(Role.current, call) if Role.current else call()

    if _find(root, name) is not None:
        wrapt.wrap_function_wrapper(root, name, dispatch)


def intercept(owner: Any, name: str, wrapper: Callable[[Call], Any]) -> None:
    """For one object's method, outside whatever a subclass has made of it."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return wrapper(Call(method, owner, args, kwargs))

    setattr(owner, name, dispatch)


def part(package: str, path: str) -> Any:
    """What `module:name` is within the package, or None."""
    module, _, name = path.partition(":")
    try:
        return _find(importlib.import_module(f"{package}.{module}"), name)
    except ImportError:
        return None


def check_fit(role: Role, package: str, fitting: str, parts: Iterable[str]) -> None:
    """Each part is `module:name`, and then the parameters or attributes that its code must name."""
    for path, *words in map(str.split, parts):
        found = part(package, path)
        code = getattr(inspect.unwrap(found), "__code__", None) if callable(found) else None
        named = (*code.co_varnames, *code.co_names) if code else ()
        if (
            missing := [path]
            if found is None
            else [f"{w} in {path}" for w in words if w not in named]
        ):
            version = importlib.import_module(package).__version__
            role.refuse(
                f"`tenure run` does not fit {package} {version}, which has no {missing[0]}; it "
                f"is made for {fitting}"
            )


def _find(root: Any, name: str) -> Any:
    return functools.reduce(lambda owner, key: getattr(owner, key, None), name.split("."), root)
