"""A remark that a correct program may draw, and that must therefore not be shown as a warning."""


class Notice(str):
    """The text of such a remark. It goes wherever a warning's text goes, and is shown calmly."""

    __slots__ = ()
