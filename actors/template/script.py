"""What `tenure run` knows of a script, which declares no job."""

import attrs


@attrs.frozen
class ScriptSurvey:
    """What the script showed when the probe ran it up to its training call."""

    seed: int
    batch_size: int | None
    """Of the script's own loader."""
    accumulation: int
    steps: int | None
    epoch_batches: int | None
    """For each of the first start's ranks, before any limit. None for a stream of no length."""
    collates: bool
    folder: str
    """Where the framework writes."""
    generators: str = ""
    """A digest of the global generators, as the script's set-up left them."""


@attrs.frozen
class Libraries:
    """The installed modules that the script imported, and the variables that it had set."""

    modules: tuple[str, ...] = ()
    environment: dict[str, str] = attrs.Factory(dict)


@attrs.frozen
class Script:
    ranks: int
    """On all hosts, at the first start. They fix the whole batch."""
    began_s: float
    directory: str
    is_new: bool = True
    """No step has been taken, so any checkpoint of the framework's is from another run."""
    is_check: bool = False
    survey: ScriptSurvey | None = None
    libraries: Libraries = Libraries()
