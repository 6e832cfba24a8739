"""Where a checkpoint folder is put together, before it is moved into place."""

import uuid
from pathlib import Path


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def token_of(draft: Path) -> str:
    """Its files have this in their names."""
    return draft.name.split(".")[-2]
