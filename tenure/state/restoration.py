"""This module has the record of what a restore did. It does not import torch."""

import attrs


@attrs.frozen
class Restoration:
    """What a consumer has restored. The supervisor tells the user, and says if it is exact."""

    changes: list[str] = attrs.Factory(list)
    """The settings that were edited in the code and have won over the saved ones, in words."""
    restored: list[str] = attrs.Factory(list)
    """The kept names that got their saved state."""
    missing: list[str] = attrs.Factory(list)
    """The names that are kept, but are not in the saved state."""
    unused: list[str] = attrs.Factory(list)
    """The names that are in the saved state, but are not kept."""
