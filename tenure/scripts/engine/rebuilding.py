"""This module compiles a copy of a function that begins at a site in its middle.

`tracking.reentry` does the rewriting. What is particular to a script is the site itself. At the top
of a loop's body, the copy says that it has arrived. At a call, it runs the next frame's copy in the
place of the callee, so the call's arguments are not evaluated again.

A copy talks to the `LoopResumption` that runs it, which it finds as `hooks.resumer`.
"""

import ast
import copy
import itertools
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import Any

from tenure.scripts.engine import functions
from tenure.scripts.engine.functions import Function, Site, end_of
from tenure.scripts.engine.instrumenting import hook_call, own_nodes
from tenure.scripts.engine.limits import is_harmless
from tenure.scripts.engine.syntax import COMPREHENSIONS, name_called
from tenure.state.tracking import recompiling, reentry
from tenure.state.tracking.reentry import PREFIX, load, placed
from tenure.state.tracking.saver import Unsaveable

_RESUMPTION = f"{PREFIX}resumption"
_SIMPLE = (ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.If)
# These call a function from C, and do not simply return its result.
_CALLING_FROM_C = {"all", "any", "deque", "dict", "exec", "fromiter", "list", "max", "min", "next"}
_CALLING_FROM_C |= {"reduce", "set", "sorted", "sum", "tuple"}


def obstacle(site: Site | None, callee: CodeType) -> str | None:
    """Returns why a frame cannot be taken back into the call at which it stands, if it cannot."""
    if site is None or not isinstance(site.node, ast.Call):
        return "is not a plain call"
    statement = site.way[-1].statement
    called = name_called(site.node)
    if callee.co_name == functions.MODULE or (
        called in _CALLING_FROM_C and called != callee.co_name
    ):
        return "is not a plain call"
    if not isinstance(statement, _SIMPLE):
        return "has the call in the header of a loop, an `if` or a `with`"
    around = _path(statement, site.node)
    if any(isinstance(each, COMPREHENSIONS) for each in around):
        return "has the call in a comprehension"
    if not is_harmless(*operands_before(site)):
        return "calls something else first"
    return obstacle_around(site)


def obstacle_around(site: Site) -> str | None:
    try:
        reentry.check(site.way)
    except Unsaveable:
        return "is in a `finally` block, or in a handler that may raise again"
    return None


def operands_before(site: Site) -> list[ast.AST]:
    """Returns what a statement evaluates before its call, which its copy evaluates again."""
    if not isinstance(site.node, ast.Call):
        return []
    path = _path(site.way[-1].statement, site.node)
    found: list[ast.AST] = []
    for outer, inner in itertools.pairwise(path):
        is_chosen = isinstance(outer, ast.IfExp) and inner is not outer.test
        if not (is_chosen or isinstance(outer, ast.BoolOp | ast.Assign | ast.AnnAssign | ast.If)):
            others = (each for each in ast.iter_child_nodes(outer) if each is not inner)
            placed_ones = (each for each in others if hasattr(each, "lineno"))
            found += (each for each in placed_ones if end_of(each) < end_of(site.node))
    return found


def names_read(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def bindings(site: Site) -> dict[str, ast.stmt]:
    """Returns for some variables the statement that gives them their value on the way to a site."""
    found: dict[str, ast.stmt] = {}
    for turn in site.way:
        for statement in turn.block[: turn.at]:
            for name in _names_set(statement):
                found.pop(name, None)
            found |= dict.fromkeys(_names_bound(statement), statement)
    return found


def copy_from(
    function: Function,
    code: CodeType,
    site: Site,
    *,
    prologue: Sequence[ast.stmt] = (),
    entered_again: Collection[int] = (),
    is_anchor: bool = False,
) -> CodeType:
    """Returns code that runs the prologue, and then goes on from a site.

    The `with` items whose numbers among the site's holders are in `entered_again` are evaluated
    again. The other holders come from the `LoopResumption`.
    """
    holders = site.holders

    def held(holder: ast.For | ast.withitem) -> ast.expr:
        return hook_call("resumer", "held", arguments=(ast.Constant(holders.index(holder)),))

    def item(old: ast.withitem) -> ast.withitem:
        return old if holders.index(old) in entered_again else ast.withitem(held(old))

    def arrival(statement: ast.stmt) -> list[ast.stmt]:
        if isinstance(site.node, ast.Call):
            inner = placed(hook_call("resumer", "call"), site.node)
            return [_replaced(_path(statement, site.node), inner)]
        return [ast.Expr(hook_call("resumer", "arrive"))]

    rest = reentry.Rewriter(held, item, arrival).rest(site.way)
    return _compiled(function, code, [*prologue, *rest], is_anchor)


def copy_of_loop(function: Function, code: CodeType, site: Site, *, has_source: bool) -> CodeType:
    """Returns code that runs one loop from its top, with `has_source` over another iterable."""
    loop: Any = copy.copy(site.node)
    if has_source:
        loop.iter = placed(hook_call("resumer", "held", arguments=(ast.Constant(0),)), loop.iter)
    return _compiled(function, code, [loop], is_anchor=True)


def _compiled(
    function: Function, code: CodeType, rest: list[ast.stmt], is_anchor: bool
) -> CodeType:
    """The anchor's own frame goes on after the loop, so its copy hands back its variables."""
    begin: ast.stmt = ast.Expr(hook_call("resumer", "begin"))
    if is_anchor:
        hand_back = ast.Attribute(load(_RESUMPTION), "hand_back", ast.Load())
        rest = [ast.Try(rest, [], [], [ast.Expr(ast.Call(hand_back, [], []))])]
        begin = ast.Assign([ast.Name(_RESUMPTION, ast.Store())], begin.value)  # type: ignore[attr-defined]
    first = next(each for each in own_nodes(*reversed(rest)) if hasattr(each, "lineno"))
    rest = [placed(each, first) for each in (begin, *rest)]
    if function.definition:
        made = recompiling.compiled(rest, function.body, code, function.definition)
    else:
        flags = code.co_flags & recompiling.ANNOTATIONS_FLAG
        made = compile(ast.Module(rest, []), code.co_filename, "exec", flags, dont_inherit=True)
    functions.add_copy(made, function)
    return made


def _path(outer: ast.AST, inner: ast.AST) -> list[ast.AST]:
    """Returns the nodes from one down to another within it, or nothing if that is not within it."""
    if outer is inner:
        return [inner]
    for child in ast.iter_child_nodes(outer):
        if not isinstance(child, ast.stmt) and (path := _path(child, inner)):
            return [outer, *path]
    return []


def _replaced(path: list[ast.AST], new: ast.AST) -> Any:
    """Returns the first node with another in the last one's place. No condition is asked again."""
    outer, *rest = path
    if not rest:
        return new
    old, inner = rest[0], _replaced(rest, new)
    if isinstance(outer, ast.IfExp) and old is not outer.test:
        return inner
    changed: Any = copy.copy(outer)
    if isinstance(outer, ast.BoolOp):
        changed.values = [inner, *outer.values[outer.values.index(old) + 1 :]]  # type: ignore[arg-type]
        return changed if len(changed.values) > 1 else inner
    for field, value in ast.iter_fields(outer):
        if value is old:
            setattr(changed, field, inner)
        elif isinstance(value, list) and old in value:
            setattr(changed, field, [inner if each is old else each for each in value])
    return changed


def _names_set(statement: ast.stmt) -> Iterator[str]:
    for node in own_nodes(statement):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id


def _names_bound(statement: ast.stmt) -> list[str]:
    """Returns the variables that a statement is sure to set, without reading what they had."""
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.Import(names) | ast.ImportFrom(_, names):
            return [(each.asname or each.name).partition(".")[0] for each in names]
        case ast.Assign(_, value) | ast.AnnAssign(_, _, value) if value:
            bound = list(_names_set(statement))
            return bound if names_read(value).isdisjoint(bound) else []
    return []
