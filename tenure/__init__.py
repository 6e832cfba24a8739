"""Supervised PyTorch training. What this module exports is the whole public API.

Names load on first use, so that `import tenure` is quick and does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .actors.data.augmentation.blur import directional_blur_3d, gaussian_blur_3d
    from .actors.data.augmentation.recipe import ValueAugmentation
    from .actors.data.streams.batch import StreamBatch
    from .actors.data.streams.declaration import Streams
    from .actors.data.streams.needs import Needs
    from .actors.data.streams.stream import Stream
    from .actors.errors import JobError
    from .actors.job import Evaluation, Job, Policy
    from .actors.loop.evaluation import EvaluationPhase
    from .actors.loop.run import Run
    from .actors.loop.step import Step
    from .actors.runtime.actor import Actor
    from .actors.runtime.descriptors import Descriptor
    from .actors.runtime.errors import (
        ActorDied,
        ActorError,
        AskTimeout,
        RemoteError,
        UndeclaredMessage,
    )
    from .actors.runtime.ref import Ref
    from .actors.runtime.tree import ActorSpec, Supervisor
    from .supervisor.client import Client, Request, RequestFailed, connect
    from .supervisor.reports import Report

_MODULES = {
    "actors.loop.evaluation": "EvaluationPhase",
    "actors.loop.run": "Run",
    "actors.loop.step": "Step",
    "actors.data.augmentation.blur": "directional_blur_3d gaussian_blur_3d",
    "actors.data.augmentation.recipe": "ValueAugmentation",
    "actors.data.streams.batch": "StreamBatch",
    "actors.data.streams.declaration": "Streams",
    "actors.data.streams.stream": "Stream",
    "actors.data.streams.needs": "Needs",
    "actors.errors": "JobError",
    "actors.job": "Evaluation Job Policy",
    "actors.runtime.actor": "Actor",
    "actors.runtime.descriptors": "Descriptor",
    "actors.runtime.errors": "ActorDied ActorError AskTimeout RemoteError UndeclaredMessage",
    "actors.runtime.ref": "Ref",
    "actors.runtime.tree": "ActorSpec Supervisor",
    "supervisor.client": "Client Request RequestFailed connect",
    "supervisor.reports": "Report",
}

__all__ = [
    "Actor",
    "ActorDied",
    "ActorError",
    "ActorSpec",
    "AskTimeout",
    "Client",
    "Descriptor",
    "Evaluation",
    "EvaluationPhase",
    "Job",
    "JobError",
    "Needs",
    "Policy",
    "Ref",
    "RemoteError",
    "Report",
    "Request",
    "RequestFailed",
    "Run",
    "Step",
    "Stream",
    "StreamBatch",
    "Streams",
    "Supervisor",
    "UndeclaredMessage",
    "ValueAugmentation",
    "connect",
    "directional_blur_3d",
    "gaussian_blur_3d",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names.split():
                value = getattr(importlib.import_module(f".{module}", __name__), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
