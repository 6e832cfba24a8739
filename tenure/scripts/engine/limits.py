"""This module lets an edit change how long a loop goes on.

Python evaluates `range(args.epochs)` once, so the iterator that a snapshot has would ignore a new
number of epochs. The snapshot therefore also notes what the header's limit came to. If the edited
code makes it another, the iterator is lengthened or shortened to match.

Only expressions that cannot change anything are evaluated here.
"""

import ast
import functools
import sys
from collections.abc import Mapping
from types import CodeType
from typing import Any

from tenure.job.interruptions import raise_if_interruption
from tenure.scripts.engine.instrumenting import Loop, own_nodes
from tenure.scripts.engine.syntax import name_called
from tenure.state.tracking.savers.choice import saver_of
from tenure.state.tracking.savers.iterators import range_left
from tenure.state.tracking.structures import CStructure
from tenure.state.tracking.values import objects_in

_HARMLESS_CALLS = frozenset({"len", "int", "float", "min", "max", "round", "abs", "str", "ceil"})
_EFFECTS = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
_RANGE_ITERATOR = type(iter(range(0)))
_INDEX = {"_index": "size"} if sys.version_info < (3, 12) else {}
_RANGE = CStructure(**_INDEX, _start="size", _step="size", length="size")
_MOST_SEARCHED = 40


def is_harmless(*nodes: ast.AST) -> bool:
    """Says whether evaluating some expressions a second time changes nothing."""
    for node in own_nodes(*nodes):
        is_other_call = isinstance(node, ast.Call) and name_called(node) not in _HARMLESS_CALLS
        if isinstance(node, _EFFECTS) or is_other_call:
            return False
    return True


def range_of(loop: Any, namespace: dict[str, Any], variables: Mapping[str, Any]) -> range | None:
    """Returns what the `range` in a loop's header comes to now, if that can be told."""
    code = _range_code(loop) if isinstance(loop, ast.For) else None
    found = _evaluate(code, namespace, variables)
    return found if type(found) is range else None


def move_limit(iterator: Any, was: int, now: int) -> None:
    """Has the range within an iterator, such as `enumerate` or a progress bar, stop elsewhere."""
    found, seen = [iterator], {id(iterator)}
    for value in found:
        if type(value) is _RANGE_ITERATOR:
            left = range_left(value)
            if len(range(left.start, was, left.step)) == len(left):
                more = len(range(left.start, now, left.step)) - len(left)
                _RANGE.write(value, length=_RANGE.read(value)["length"] + more)
                return
        elif hasattr(type(value), "__next__") and len(found) < _MOST_SEARCHED:
            fields = saver.read(value) if (saver := saver_of(value)) else {}
            inner = (each for _, each in objects_in(tuple(fields.values())) if id(each) not in seen)
            found += inner
            seen.update(map(id, found))


def would_go_on(
    loop: Loop, ending: str, namespace: dict[str, Any], variables: Mapping[str, Any]
) -> bool:
    """Says whether a `while` loop that has ended would no longer end where it did."""
    if not isinstance(loop, ast.While) or len(loop.orelse) > 1:
        return False
    test = loop.test
    if ending == "break":
        ends = loop.body[1], loop.body[-1]  # Its first statement is the hook.
        breaks = [each for each in own_nodes(loop) if isinstance(each, ast.Break)]
        exits = [each for each in ends if isinstance(each, ast.If) and each.body[-1] in breaks]
        if len(breaks) != 1 or not exits:
            return False
        test = ast.BoolOp(ast.And(), [test, ast.UnaryOp(ast.Not(), exits[0].test)])
    elif ending != "exhausted":
        return False
    return bool(_evaluate(_code_of(test), namespace, variables))


@functools.cache
def _range_code(loop: ast.For) -> CodeType | None:
    for node in ast.walk(loop.iter):
        if isinstance(node, ast.Call):
            name = name_called(node)
            if name in ("range", "trange") and is_harmless(*node.args):
                call = ast.Call(ast.Name("range", ast.Load()), node.args, [])
                return _compiled(call)
    return None


def _code_of(expression: ast.expr) -> CodeType | None:
    return _compiled(expression) if is_harmless(expression) else None


def _compiled(expression: ast.expr) -> CodeType:
    return compile(ast.unparse(expression), "<header>", "eval")


def _evaluate(
    code: CodeType | None, namespace: dict[str, Any], variables: Mapping[str, Any]
) -> Any:
    try:
        return eval(code, namespace, dict(variables)) if code else None
    except Exception as error:
        raise_if_interruption(error)
        # It needs a variable that is gone, so the loop stays as it is.
        return None
