"""This module follows what torch's compiler records of the shapes that it has met.

Once a shape has varied, torch compiles a general kernel, whose bits may differ from those of a
kernel for one shape. It writes that into a record, from which a restart compiles the same. A
standby that has rehearsed before then holds the earlier kernel, and must be replaced.

It leans on the private `torch._dynamo.pgo.put_local_code_state`, which writes the record.
"""

from collections.abc import Callable
from typing import Any

import wrapt


def follow_record(may_write: Callable[[], bool], on_written: Callable[[], None]) -> None:
    """Lets the record be written only while `may_write` holds, and calls `on_written` after it."""

    def write(real: Any, owner: object, arguments: Any, named: Any) -> None:
        if may_write():
            real(*arguments, **named)
            on_written()

    def install(module: Any) -> None:
        if hasattr(module, "put_local_code_state"):
            wrapt.wrap_function_wrapper(module, "put_local_code_state", write)

    wrapt.register_post_import_hook(install, "torch._dynamo.pgo")
