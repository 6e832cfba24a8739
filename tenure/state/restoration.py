"""What a restore did, for the supervisor to tell."""

import attrs


@attrs.frozen
class Restoration:
    changes: list[str] = attrs.Factory(list)
    """The edited settings that won over the restored ones."""
    restored: list[str] = attrs.Factory(list)
    missing: list[str] = attrs.Factory(list)
    """Kept, but not in the saved state."""
    unused: list[str] = attrs.Factory(list)
    """In the saved state, but not kept."""
