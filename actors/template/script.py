"""This module has what `tenure run` knows of a script, which unlike a job file declares nothing.

It learns most of it from the *probe*, a process that runs the script up to its training call.
"""

import attrs


@attrs.frozen
class ScriptSurvey:
    """This is what the probe found when it had run the script up to its training call."""

    seed: int
    batch_size: int | None
    """The batch size of the script's own loader."""
    accumulation: int
    steps: int | None
    epoch_batches: int | None
    """The batches in an epoch for each of the first start's ranks, before any limit.

    It is None for a stream of no length.
    """
    collates: bool
    folder: str
    """Where the framework writes."""
    generators: str = ""
    """A digest of the global generators, as the script's set-up left them."""


@attrs.frozen
class Libraries:
    """These are installed modules to import, and the variables to set while importing them."""

    modules: tuple[str, ...] = ()
    environment: dict[str, str] = attrs.Factory(dict)


@attrs.frozen
class Script:
    """A `Script` holds what every process needs in order to run the user's script alike."""

    ranks: int
    """The number of ranks on all hosts at the first start, which fixes the whole batch."""
    began_s: float
    directory: str
    is_new: bool = True
    """No step has been taken, so any checkpoint of the framework's is from another run."""
    is_check: bool = False
    survey: ScriptSurvey | None = None
    libraries: Libraries = Libraries()
