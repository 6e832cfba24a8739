"""Supervised PyTorch training. What this module exports is the whole public API.

Names load on first use, so that `import tenure` is quick and does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenure.actors.runtime.actor import Actor
    from tenure.actors.runtime.descriptors import Descriptor
    from tenure.actors.runtime.errors import (
        ActorDied,
        ActorError,
        AskTimeout,
        RemoteError,
        UndeclaredMessage,
    )
    from tenure.actors.runtime.ref import Ref
    from tenure.actors.runtime.tree import ActorSpec, Supervisor
    from tenure.extras.augmentation.blur import directional_blur_3d, gaussian_blur_3d
    from tenure.extras.augmentation.recipe import ValueAugmentation
    from tenure.extras.streams.batch import StreamBatch
    from tenure.extras.streams.declaration import Streams
    from tenure.extras.streams.needs import Needs
    from tenure.extras.streams.stream import Stream
    from tenure.job.declaration import Evaluation, Job, Policy
    from tenure.job.errors import JobError
    from tenure.loop.evaluation import EvaluationPhase
    from tenure.loop.run import Run
    from tenure.loop.step import Step
    from tenure.supervisor.client import Client, Request, RequestFailed, connect
    from tenure.supervisor.reports import Report

_MODULES = {
    "tenure.loop.evaluation": "EvaluationPhase",
    "tenure.loop.run": "Run",
    "tenure.loop.step": "Step",
    "tenure.extras.augmentation.blur": "directional_blur_3d gaussian_blur_3d",
    "tenure.extras.augmentation.recipe": "ValueAugmentation",
    "tenure.extras.streams.batch": "StreamBatch",
    "tenure.extras.streams.declaration": "Streams",
    "tenure.extras.streams.stream": "Stream",
    "tenure.extras.streams.needs": "Needs",
    "tenure.job.errors": "JobError",
    "tenure.job.declaration": "Evaluation Job Policy",
    "tenure.actors.runtime.actor": "Actor",
    "tenure.actors.runtime.descriptors": "Descriptor",
    "tenure.actors.runtime.errors": "ActorDied ActorError AskTimeout RemoteError UndeclaredMessage",
    "tenure.actors.runtime.ref": "Ref",
    "tenure.actors.runtime.tree": "ActorSpec Supervisor",
    "tenure.supervisor.client": "Client Request RequestFailed connect",
    "tenure.supervisor.reports": "Report",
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
                value = getattr(importlib.import_module(module), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
