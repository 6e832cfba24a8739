"""Prints the public surface as JSON.

`fixtures/released-surface.json` is its output for 0.1.0, less the members that no user doc shows.
"""

import inspect
import json

import attrs
import typer

import tenure
from tenure.cli import app

MADE_BY_TENURE = ("Run", "Step", "EvaluationPhase", "Client", "Request", "Ref")


def parameters(function):
    """In order, each as [name, kind, default]."""
    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, describe(p.default)] for p in listed]


def describe(default):
    if default is inspect.Parameter.empty:
        return "required"
    return repr(default) if isinstance(default, int | float | str | tuple | None) else "an object"


def names():
    found = {}
    for name in tenure.__all__:
        value = getattr(tenure, name)
        if not inspect.isclass(value):
            found[name] = parameters(value)
            continue
        own = inspect.isfunction(value.__init__) and name not in MADE_BY_TENURE
        found[name] = parameters(value) if own else []
        for key in (*dir(value), *(attrs.fields_dict(value) if attrs.has(value) else ())):
            member = getattr(value, key, None)
            if not key.startswith("_") and not any(hasattr(base, key) for base in (dict, OSError)):
                found[f"{name}.{key}"] = parameters(member) if inspect.isfunction(member) else []
    return found


def flags():
    commands = typer.main.get_command(app).commands.items()
    return {
        name: [flag for p in each.params for flag in (*p.opts, *p.secondary_opts)]
        for name, each in commands
    }


if __name__ == "__main__":
    print(json.dumps({"names": names(), "flags": flags()}, indent=0))
