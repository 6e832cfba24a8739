"""This module saves what `torch.compile` returns. The compiler's own caches are not state."""

import pickle
import types
from typing import Any

from tenure.job.interruptions import raise_if_interruption
from tenure.state.tracking.saver import Fields, Recipe, Saver, Unsaveable


def compiled(inner: Any, options: bytes) -> Any:
    return pickle.loads(options)(inner)


class CompiledSaver(Saver):
    """Saves a compiled module or function as what it wraps, and the options of the compiler."""

    is_writable = False

    def read(self, value: Any) -> Fields:
        is_function = type(value) is types.FunctionType
        return {"\0inner": value._torchdynamo_orig_callable if is_function else value._orig_mod}

    def recipe(self, value: Any) -> Recipe:
        try:
            if type(value) is types.FunctionType:
                cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
                options = pickle.dumps(cells["self"].cell_contents)
            else:
                options = pickle.dumps(value.dynamo_ctx)
        except Exception as error:
            raise_if_interruption(error)
            raise Unsaveable(
                "was compiled inside the loop, with options that cannot be saved",
                "call torch.compile before the loop",
            ) from None
        return compiled, (*self.read(value).values(), options)


COMPILED = CompiledSaver()
SAVERS: dict[str, Saver] = {"torch._dynamo.eval_frame.OptimizedModule": COMPILED}
