"""Tells an error that only came by from one that the code at hand has caused.

A rank pickles, compares and restores the user's objects, and takes an error there as a fact about
the object: it cannot be saved, or no longer fits. But a signal's handler, such as a watchdog's, may
raise between any two instructions, and memory may run out anywhere. Such an error says nothing of
the object. It must end the attempt as it would have in the user's own code, so that the next
attempt starts from the last snapshot.
"""

import inspect
import itertools
import traceback
from types import FrameType


def raise_if_interruption(error: BaseException) -> None:
    """Raises the error again if it is a lack of memory, or comes from a signal's handler."""
    if isinstance(error, MemoryError) or is_from_signal_handler(error):
        raise error


def interruption_behind(refusal: BaseException) -> BaseException:
    """Returns the error of a signal's handler that has led to this refusal, or else the refusal."""
    cause = refusal.__context__
    while cause is not None and not is_from_signal_handler(cause):
        cause = cause.__context__
    return refusal if cause is None else cause


def is_from_signal_handler(error: BaseException) -> bool:
    """Says whether the error was raised in a signal's handler, or in what that has called."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(itertools.starmap(_is_interrupted_by, itertools.pairwise(frames)))


def _is_interrupted_by(caller: FrameType, called: FrameType) -> bool:
    """Knows a handler by its arguments, which are the signal and the frame that it interrupts.

    `signal.getsignal` would not do, since a handler often removes itself before it raises.
    """
    names, rest, _, variables = inspect.getargvalues(called)
    arguments = [variables.get(name) for name in names]
    if rest and type(more := variables.get(rest)) is tuple:
        arguments += more
    return any(
        type(number) is int and frame is caller for number, frame in itertools.pairwise(arguments)
    )
