"""Rules for the whole source that the import layers in `pyproject.toml` cannot express."""

import ast
import collections
import graphlib
import importlib
import pkgutil

import grimp
import pytest

from harness import ROOT
from tenure.actors.runtime.child import ActorType

GRAPH = grimp.build_graph("tenure", cache_dir=None)


@pytest.fixture(scope="module")
def trees():
    """The syntax tree of each source file, by its path."""
    # `rglob` does not follow the links in `tenure/`.
    folders = ("tenure", "actors", "supervisor", "tui")
    files = sorted(file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    assert len(files) > 100
    return {str(file.relative_to(ROOT)): ast.parse(file.read_bytes()) for file in files}


def classes_in(trees):
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                yield path, node


def has_methods(node):
    return any(isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) for each in node.body)


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions, and those that are only for types, count too."""
    imports = {module: GRAPH.find_modules_directly_imported_by(module) for module in GRAPH.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_each_actor_type_names_a_class_that_exists():
    protocols = [importlib.import_module(m) for m in GRAPH.modules if m.endswith(".protocol")]
    found = [v for module in protocols for v in vars(module).values() if isinstance(v, ActorType)]
    assert len(found) >= 9
    assert all(isinstance(pkgutil.resolve_name(each.factory), type) for each in found)


def test_every_module_says_what_it_is_for(trees):
    assert [path for path, tree in trees.items() if not ast.get_docstring(tree)] == []


def test_every_class_with_methods_says_what_it_is_for(trees):
    silent = [
        f"{path}: {node.name}"
        for path, node in classes_in(trees)
        if has_methods(node) and not ast.get_docstring(node)
    ]
    assert silent == []


def test_no_two_classes_share_a_name(trees):
    """A leading underscore does not make a name another one."""
    places = collections.defaultdict(list)
    for path, node in classes_in(trees):
        places[node.name.lstrip("_")].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
