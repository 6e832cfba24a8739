"""Messages as JSON. Nothing between hosts is a pickle, so no message can run code."""

from typing import Any

import cattrs


class Codec:
    """Turns the listed attrs classes into plain data and back. It builds no other class."""

    def __init__(self, *kinds: type) -> None:
        self._kinds = {kind.__name__: kind for kind in kinds}
        self._converter = cattrs.Converter(detailed_validation=False)

    def encode(self, message: object) -> list[Any]:
        return [type(message).__name__, self._converter.unstructure(message)]

    def decode(self, data: Any) -> Any:
        """Raises `ValueError` for anything that `encode` could not have made."""
        try:
            name, fields = data
            return self._converter.structure(fields, self._kinds[name])
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"not a message: {error!r}") from None
