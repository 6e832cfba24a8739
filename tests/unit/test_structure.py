"""What the layers in `pyproject.toml` cannot say."""

import graphlib
import importlib
import pkgutil

import grimp

from tenure.actors.runtime.child import ActorType

GRAPH = grimp.build_graph("tenure", cache_dir=None)


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions, and those that are only for types, count too."""
    imports = {module: GRAPH.find_modules_directly_imported_by(module) for module in GRAPH.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_each_actor_type_names_a_class_that_exists():
    protocols = [importlib.import_module(m) for m in GRAPH.modules if m.endswith(".protocol")]
    found = [v for module in protocols for v in vars(module).values() if isinstance(v, ActorType)]
    assert len(found) >= 9
    assert all(isinstance(pkgutil.resolve_name(each.factory), type) for each in found)
