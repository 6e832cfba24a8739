"""Tenure supervises PyTorch training. What this module exports is the whole public API.

Every actor and every command imports this package, and most of them have no use for torch. So a
name is imported only when it is first used. Type checkers and editors cannot follow that, which is
why each name appears twice: as an import for them, and in a table for the interpreter.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenure.actors.runtime.actor import Actor as Actor
    from tenure.actors.runtime.descriptors import Descriptor as Descriptor
    from tenure.actors.runtime.errors import ActorDied as ActorDied
    from tenure.actors.runtime.errors import ActorError as ActorError
    from tenure.actors.runtime.errors import AskTimeout as AskTimeout
    from tenure.actors.runtime.errors import RemoteError as RemoteError
    from tenure.actors.runtime.errors import UndeclaredMessage as UndeclaredMessage
    from tenure.actors.runtime.ref import Ref as Ref
    from tenure.actors.runtime.tree import ActorSpec as ActorSpec
    from tenure.actors.runtime.tree import Supervisor as Supervisor
    from tenure.extras.augmentation.blur import directional_blur_3d as directional_blur_3d
    from tenure.extras.augmentation.blur import gaussian_blur_3d as gaussian_blur_3d
    from tenure.extras.augmentation.recipe import ValueAugmentation as ValueAugmentation
    from tenure.extras.streams.batch import StreamBatch as StreamBatch
    from tenure.extras.streams.declaration import Streams as Streams
    from tenure.extras.streams.needs import Needs as Needs
    from tenure.extras.streams.stream import Stream as Stream
    from tenure.job.declaration import Evaluation as Evaluation
    from tenure.job.declaration import Job as Job
    from tenure.job.declaration import Policy as Policy
    from tenure.job.errors import JobError as JobError
    from tenure.loop.evaluation import EvaluationPhase as EvaluationPhase
    from tenure.loop.run import Run as Run
    from tenure.loop.step import Step as Step
    from tenure.supervisor.client import Client as Client
    from tenure.supervisor.client import Request as Request
    from tenure.supervisor.client import RequestFailed as RequestFailed
    from tenure.supervisor.client import connect as connect
    from tenure.supervisor.reports import Report as Report
else:
    _MODULE_OF = {
        "Actor": "tenure.actors.runtime.actor",
        "Descriptor": "tenure.actors.runtime.descriptors",
        "ActorDied": "tenure.actors.runtime.errors",
        "ActorError": "tenure.actors.runtime.errors",
        "AskTimeout": "tenure.actors.runtime.errors",
        "RemoteError": "tenure.actors.runtime.errors",
        "UndeclaredMessage": "tenure.actors.runtime.errors",
        "Ref": "tenure.actors.runtime.ref",
        "ActorSpec": "tenure.actors.runtime.tree",
        "Supervisor": "tenure.actors.runtime.tree",
        "directional_blur_3d": "tenure.extras.augmentation.blur",
        "gaussian_blur_3d": "tenure.extras.augmentation.blur",
        "ValueAugmentation": "tenure.extras.augmentation.recipe",
        "StreamBatch": "tenure.extras.streams.batch",
        "Streams": "tenure.extras.streams.declaration",
        "Needs": "tenure.extras.streams.needs",
        "Stream": "tenure.extras.streams.stream",
        "Evaluation": "tenure.job.declaration",
        "Job": "tenure.job.declaration",
        "Policy": "tenure.job.declaration",
        "JobError": "tenure.job.errors",
        "EvaluationPhase": "tenure.loop.evaluation",
        "Run": "tenure.loop.run",
        "Step": "tenure.loop.step",
        "Client": "tenure.supervisor.client",
        "Request": "tenure.supervisor.client",
        "RequestFailed": "tenure.supervisor.client",
        "connect": "tenure.supervisor.client",
        "Report": "tenure.supervisor.reports",
    }
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(_MODULE_OF[name]), name)
        globals()[name] = value  # Later uses find it without calling this function.
        return value

    def __dir__():
        return __all__
