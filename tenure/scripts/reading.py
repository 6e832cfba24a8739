"""This module reads a file's syntax tree, to learn what it can about the file without running it.

It tells a script from a job file, finds its leading imports and counts its training calls. The
command line uses it, so it does not import torch.
"""

import ast
import itertools
from collections.abc import Iterator
from pathlib import Path

from tenure.actors.template.code import Code

_CALLS = ("train", "fit")
_FRAMEWORKS = ("transformers", "trl", "lightning", "pytorch_lightning")


def parse(code: Code) -> ast.Module:
    """Empty for a file that is not Python: running it will say what is wrong."""
    source = code.sources.get("__main__")
    try:
        return ast.parse(source.text if source else Path(code.path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def _packages(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]


def _names(tree: ast.Module) -> set[str | None]:
    nodes = itertools.product(ast.walk(tree), ("id", "name", "asname", "attr"))
    return {getattr(node, field, None) for node, field in nodes}


def is_job_file(tree: ast.Module) -> bool:
    return "tenure" in _packages(tree) and "Job" in _names(tree)


def is_script(tree: ast.Module, job_name: str) -> bool:
    """Whether it uses a framework's trainer, and cannot be giving a job of this name."""
    packages, names = set(_packages(tree)), _names(tree)
    has_trainer = any(name and name.endswith(("Trainer", "CLI")) for name in names)
    may_have_job = "tenure" in packages or names & {job_name, "*", "__getattr__"}
    return bool(packages.intersection(_FRAMEWORKS)) and has_trainer and not may_have_job


def leading_imports(tree: ast.Module) -> Iterator[tuple[str, tuple[str, ...]]]:
    """(module, names), up to the first statement that may change what an import does."""
    for node in tree.body[bool(ast.get_docstring(tree)) :]:
        if isinstance(node, ast.Import):
            yield from ((alias.name, ()) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module, tuple(alias.name for alias in node.names)
        else:
            return


def most_training_calls(tree: ast.Module) -> int:
    """On one path through the top level, or through any one function. A loop counts twice."""
    scopes = (node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.FunctionDef))
    return max(sum(map(_training_calls, scope.body)) for scope in scopes)


def _training_calls(node: ast.AST) -> int:
    def total(*nodes: ast.AST) -> int:
        return sum(map(_training_calls, nodes))

    match node:
        case ast.FunctionDef():
            return 0
        case ast.If(test, body, orelse):
            return total(test) + max(total(*body), total(*orelse))
        case ast.Try(body, _, orelse, finalbody):
            return total(*body, *orelse, *finalbody)
        case ast.Call(ast.Attribute(owner, name)) if name in _CALLS:
            return int(ast.unparse(owner).lower().rpartition(".")[2].startswith("trainer"))
    return total(*ast.iter_child_nodes(node)) * (2 if isinstance(node, ast.For | ast.While) else 1)
