"""This module reads the source of one of the user's functions that a load may run.

It accepts only what is known to be harmless. Above all, the function may change an object only if
it has provably made that object itself. So its arguments count as shared, and so does whatever an
unknown call returns. The source also shows the branches that no load has taken yet.
"""

import ast
import builtins
import enum
import inspect
import math
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tenure.actors.worker import harmless
from tenure.data.bytecode import uses_of_globals
from tenure.job.origin import is_users
from tenure.state.tracking.code import definition_at, locate, module_name
from tenure.state.tracking.values import ABSENT

CONSTRUCTORS = ("__init__", "__post_init__")
_NEW_VALUES = (
    *(ast.Constant, ast.JoinedStr, ast.BinOp, ast.Compare),
    *(ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp),
)
_NOT_FOLLOWED = (ast.Global, ast.Nonlocal, ast.ClassDef, ast.Match, ast.AsyncFunctionDef)


class InDoubt(Exception):
    """A load may do more than read. The text says what has raised the doubt."""


class LoadCode:
    """What one function uses, for the caller to judge in its turn.

    Making one raises `InDoubt` if the function itself may do more than read. `functions` are those
    of `harmless.functions`.
    """

    def __init__(self, function: types.FunctionType, functions: harmless.Limits) -> None:
        self.values: list[Any] = []
        """The globals that it reads, apart from the harmless functions."""
        self.attributes: set[str] = set()
        """The names that it reads or calls on any object."""
        self.unlisted: set[str] = set()
        """Those of them that are harmless only if they are the user's own."""
        self.unlisted_on_self: set[str] = set()
        self.copiers: set[str] = set()
        """The methods that it takes to return a new object, as a library's of that name does."""
        self.assigned: set[str] = set()
        """The attributes that it gives to the object that it constructs."""
        self._function, self._functions = function, functions
        node = definition_at(locate(function, module_name(function.__globals__))).node
        body: Sequence[ast.AST] = node.body if isinstance(node, ast.FunctionDef) else [node]
        self._parents = dict(pair for each in body for pair in _with_parents(each, node))
        self._find_variables()
        for each in self._parents:
            self._check(each)

    def _find_variables(self) -> None:
        """Finds the names whose value is known, and those that hold only objects of this call."""
        function, code = self._function, self._function.__code__
        scope = vars(builtins) | function.__globals__
        self._known = {name: scope.get(name, ABSENT) for name in uses_of_globals(function)}
        given: dict[str, list[ast.AST | None]] = {}
        for node, parent in self._parents.items():
            for name, value in _bindings(node, parent):
                given.setdefault(name, []).append(value)
        imports = [pair for node in self._parents for pair in _imports(node)]
        count = code.co_argcount + code.co_kwonlyargcount
        count += sum(bool(code.co_flags & f) for f in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
        arguments = code.co_varnames[:count]
        outer = {*arguments, *code.co_freevars}
        for name, value in imports:
            if self._known.setdefault(name, value) is not value:
                raise InDoubt(f"{name} stands for two things")
        if any(each is ABSENT for each in self._known.values()):
            raise InDoubt(f"{code.co_name} reads a global that has no value yet")
        if not self._known.keys().isdisjoint(outer | given.keys()):
            raise InDoubt(f"{code.co_name} has a variable with the name of a global")
        is_method = "." in code.co_qualname.rpartition("<locals>.")[2]
        is_self = is_method and arguments[:1] == ("self",) and "self" not in given
        self._self = "self" if is_self else None
        if code.co_name == "__getitem__":  # Its index is a number, so `index += 1` changes nothing.
            outer -= set(arguments[1:2])
        self._own = given.keys() - outer
        while shared := {n for n in self._own if not all(map(self._is_new, given[n]))}:
            self._own -= shared

    def _check(self, node: ast.AST) -> None:
        is_allowed = not isinstance(node, _NOT_FOLLOWED)
        match node:
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                is_allowed = self._may_read(node)
            case ast.Attribute(value=owner, attr=name):
                self.assigned.add(name)
                is_plain = not isinstance(self._parents[node], ast.AugAssign)
                is_allowed = is_plain and self._is_self(owner) and self._is_constructor
            case ast.Subscript(ctx=ast.Store() | ast.Del(), value=owner):
                # `items[0] += x` may change the item, which a new container can share.
                is_plain = not isinstance(self._parents[node], ast.AugAssign)
                is_allowed = is_plain and self._is_new(owner)
            case ast.AugAssign(target=ast.Name(id=name)):
                is_allowed = name in self._own
            case ast.keyword(arg="weights_only", value=ast.Constant(value=True)):
                pass
            case ast.keyword(arg=None):  # It may hide a harmful keyword.
                called = getattr(self._parents[node], "func", None)
                is_allowed = getattr(called, "attr", None) in ("get", "get_object")
            case ast.keyword(arg=name):
                is_allowed = name not in harmless.HARMFUL_KEYWORDS
        if not is_allowed:
            raise InDoubt(f"{self._function.__qualname__} has `{ast.unparse(node)}`")

    def _may_read(self, node: ast.Name | ast.Attribute) -> bool:
        value, parent = self._value_of(node), self._parents[node]
        if value is ABSENT:
            return isinstance(node, ast.Name) or self._may_use_attribute(node)
        if id(value) in self._functions:
            return self._is_within(self._functions[id(value)], node)
        is_passed = isinstance(parent, ast.Attribute) and _is_namespace(value)
        if value is super:
            return isinstance(parent, ast.Call) and not parent.args
        if not is_passed:
            self.values.append(value)
        return True

    def _may_use_attribute(self, node: ast.Attribute) -> bool:
        name, owner = node.attr, node.value
        self.attributes.add(name)
        if _is_namespace(self._value_of(owner)):  # It has no such name yet.
            return False
        if self._is_listed(node):
            return True
        (self.unlisted_on_self if self._is_self(owner) else self.unlisted).add(name)
        return not name.startswith("__")

    def _is_listed(self, node: ast.Attribute) -> bool:
        """Returns whether this use of an attribute is harmless on any library's object."""
        name, owner, parent = node.attr, node.value, self._parents[node]
        is_called = isinstance(parent, ast.Call) and parent.func is node
        match name, parent.args if isinstance(parent, ast.Call) and is_called else None:
            case "__init__", _:
                is_super = isinstance(owner, ast.Call) and self._value_of(owner.func) is super
                return is_super and self._is_constructor
            case "request", [ast.Constant(value="GET" | "HEAD"), *_]:
                return True
            case "replace", [_, _]:  # With one argument it is a path's, and moves a file.
                return True
            case "resize", [_, *_]:  # An array's works in place, and returns nothing.
                return not isinstance(self._parents[parent], ast.Expr)
        if name in harmless.CHANGERS:
            return self._is_new(owner)
        return name in harmless.MEMBERS and self._is_within(harmless.MEMBERS[name], node)

    def _is_within(self, most: float, called: ast.AST) -> bool:
        """Returns whether a function is sure to get at most so many arguments by position."""
        match self._parents[called]:
            case _ if most == math.inf:
                return True
            case ast.Call(func=function, args=arguments) if function is called:
                is_counted = not any(isinstance(each, ast.Starred) for each in arguments)
                return is_counted and len(arguments) <= most
        return False

    @property
    def _is_constructor(self) -> bool:
        return self._function.__code__.co_name in CONSTRUCTORS

    def _is_self(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == self._self

    def _value_of(self, node: ast.AST) -> Any:
        """Returns the value of a global, or of a name within a module or a library's class."""
        match node:
            case ast.Name(id=name):
                return self._known.get(name, ABSENT)
            case ast.Attribute(attr=name) if _is_namespace(owner := self._value_of(node.value)):
                is_enum = isinstance(owner, enum.EnumType)
                names: Mapping[str, Any] = owner.__members__ if is_enum else vars(owner)
                return names.get(name, ABSENT)
        return ABSENT

    def _is_new(self, node: ast.AST | None) -> bool:
        """Returns whether an expression is sure to give an object that no other load has."""
        match node:
            case ast.Name(id=name):
                return name in self._own
            case ast.IfExp(body=body, orelse=orelse):
                return self._is_new(body) and self._is_new(orelse)
            case ast.Call():
                return self._returns_new(node)
        return isinstance(node, _NEW_VALUES)

    def _returns_new(self, call: ast.Call) -> bool:
        function = self._value_of(call.func)
        if id(function) in self._functions:
            if function.__name__ in harmless.VIEWS:
                return len(call.args) == 1 and self._is_new(call.args[0])
            return function.__name__ in harmless.MAKERS
        if function is not ABSENT or not isinstance(call.func, ast.Attribute):
            return False
        name = call.func.attr
        if name in harmless.VIEWS or (name in harmless.CHANGERS and name.endswith("_")):
            return self._is_new(call.func.value)
        if name in harmless.COPIERS:
            self.copiers.add(name)
        return name in harmless.COPIERS


def is_users_class(kind: type) -> bool:
    return is_users(getattr(sys.modules.get(kind.__module__), "__file__", None))


def _is_namespace(value: Any) -> bool:
    """Returns whether the attributes of a value can be looked up before any load runs."""
    if issubclass(type(value), type):
        return not is_users_class(value)
    return issubclass(type(value), types.ModuleType)


def _with_parents(node: ast.AST, parent: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yields a node and all within it, apart from annotations."""
    yield node, parent
    skipped = getattr(node, "annotation", None), getattr(node, "returns", None)
    for child in ast.iter_child_nodes(node):
        if child not in skipped:
            yield from _with_parents(child, node)


def _bindings(node: ast.AST, parent: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    """Yields the variable that a node binds, with its value or None if that is not spelt out."""
    match node, parent:
        case ast.Name(ctx=ast.Store(), id=name), ast.AugAssign():
            yield name, node
        case ast.Name(ctx=ast.Store(), id=name), ast.Assign() | ast.AnnAssign() | ast.NamedExpr():
            yield name, parent.value
        case ast.Name(ctx=ast.Store(), id=name), _:
            yield name, None
        case ast.arg(arg=name) | ast.FunctionDef(name=name) | ast.ExceptHandler(name=str(name)), _:
            yield name, None


def _imports(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Yields the names that an import binds, with their values. It must have run before."""
    try:
        match node:
            case ast.Import(names=names):
                for each in names:
                    module, top = sys.modules[each.name], each.name.partition(".")[0]
                    yield (each.asname, module) if each.asname else (top, sys.modules[top])
            case ast.ImportFrom(module=source, names=names, level=level):
                found = vars(sys.modules["." * level + (source or "")])
                yield from ((each.asname or each.name, found[each.name]) for each in names)
    except KeyError as error:
        raise InDoubt(f"{error} has yet to be imported") from None
