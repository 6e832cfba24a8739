"""Reads and replaces one top-level field of a sample or a batch, by key or by position."""

import copy
from collections.abc import MutableMapping
from typing import Any

from tenure.job.errors import JobError


def field(tree: Any, key: str | int) -> Any:
    """Returns the field, or raises a `JobError` that says which fields there are."""
    try:
        return tree[key]
    except (LookupError, TypeError):
        has = f"only {list(tree)}" if hasattr(tree, "keys") else f"being a {type(tree).__name__}"
        raise JobError(f"the sample has no field {key!r}, {has}") from None


def with_field(tree: Any, key: Any, value: Any) -> Any:
    """Returns a shallow copy with one field changed, since a dataset may reuse the original."""
    if isinstance(tree, tuple):
        items = with_field(list(tree), key, value)
        return tree._make(items) if hasattr(tree, "_make") else tuple(items)
    changed = copy.copy(tree) if isinstance(tree, list | MutableMapping) else dict(tree)
    changed[key] = value
    return changed
