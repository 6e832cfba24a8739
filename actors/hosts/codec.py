"""This module encodes messages for JSON, so that nothing from another host is ever unpickled."""

from typing import Any

import cattrs


class Codec:
    """A `Codec` turns instances of the listed attrs classes into plain data, and back.

    It builds no other class, so a message cannot make its receiver run code.
    """

    def __init__(self, *kinds: type) -> None:
        self._kinds = {kind.__name__: kind for kind in kinds}
        self._converter = cattrs.Converter(detailed_validation=False)

    def encode(self, message: object) -> list[Any]:
        """Returns the class's name and the message's fields."""
        return [type(message).__name__, self._converter.unstructure(message)]

    def decode(self, data: Any) -> Any:
        """Returns the message. Raises `ValueError` for anything that `encode` could not make."""
        try:
            name, fields = data
            return self._converter.structure(fields, self._kinds[name])
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"not a message: {error!r}") from None
