"""This layer keeps a script in one MLflow run through restarts, and sends each value once.

Each run that the script creates gets a tag by which a later process finds it again. The snapshot
counts the values that the script has logged under each key. If MLflow has more than that, lost
steps have sent them, and the replay leaves out as many.

Invariants:
- MLflow has a value before it is counted, so asynchronous logging is made synchronous.
- A standby waits before it first uses MLflow. A private process may read, but writes nothing.
- MLflow cannot take values back. After a rewind the counts begin again, and it has both branches.
- A fork has runs of its own in the place of those that its first snapshot names.
"""

import atexit
import functools
import importlib
import json
import os
import sys
import threading
import urllib.parse
from collections import Counter
from types import ModuleType
from typing import Any

import wrapt

from tenure.files.interception import Interception
from tenure.scripts import moments
from tenure.scripts.layers import metrics
from tenure.scripts.stage import Stage, renamed_for

_STATE = "mlflow"
_NAME_TAG = "tenure.run"
_PARENT_TAG = "mlflow.parentRunId"
_WRITING = """
    delete_tag log_artifact log_artifacts log_inputs log_outputs set_experiment_tag
    set_tag set_terminated update_run
"""
"""The client's methods that change a run, apart from those that log metrics and parameters."""


class _MlflowRuns:
    """Follows the MLflow runs of one process."""

    def __init__(self) -> None:
        self._created = 0
        self._branch = 0, 0
        """How many rewinds the run had had when the counting began, and at which step that was."""
        self._logged: Counter[str] = Counter()
        """How many values the script has logged since then, by run and key."""
        self._received: dict[str, int] = {}
        """How many of those MLflow had when this process first came to the key."""
        self._since_ms: dict[str, int | None] = {}
        """By run, when an earlier process began to log to it. None means that there was none."""
        self._params: set[tuple[str, str]] = set()
        """The run and the key of each parameter that an earlier process has logged.

        MLflow refuses a second value, which one such as a time or a host's name would get."""
        self._to_reopen: list[str] = []

    # These stand in for the methods of MLflow's client.

    def create_run(self, create: Any, client: Any, args: Any, kwargs: Any) -> Any:
        if (stage := moments.stage()) is None:
            return create(*args, **kwargs)
        given = _named(args, kwargs, "experiment_id start_time tags run_name")
        if self._to_reopen:  # This is the header of a `with`.
            return self._go_on(client, self._to_reopen.pop(0))
        name = f"{stage.run_id}-{stage.rank}-{self._created}"
        self._created += 1
        found = client.search_runs([given["experiment_id"]], f"tags.`{_NAME_TAG}` = '{name}'")
        if found or stage.is_private:
            return self._go_on(client, found[0].info.run_id if found else name)
        return create(**given | {"tags": (given.get("tags") or {}) | {_NAME_TAG: name}})

    def get_run(self, get: Any, client: Any, args: Any, kwargs: Any) -> Any:
        run_id = _named(args, kwargs, "run_id")["run_id"]
        if (stage := moments.stage()) and run_id.startswith(f"{stage.run_id}-"):
            return _made_up(run_id)
        return get(*args, **kwargs)

    def write(self, write: Any, client: Any, args: Any, kwargs: Any) -> Any:
        """Stands in for each of the `_WRITING` methods."""
        return _done() if self._is_silent() else write(*args, **kwargs)

    def log_param(self, log: Any, client: Any, args: Any, kwargs: Any) -> Any:
        given = _named(args, kwargs, "run_id key value synchronous")
        if not self._is_silent() and (given["run_id"], given["key"]) not in self._params:
            log(**given | {"synchronous": True})
        return given["value"] if given.get("synchronous", True) else _done()

    def log_metric(self, log: Any, client: Any, args: Any, kwargs: Any) -> Any:
        if (stage := _stage_of_thread()) is None:
            return self.write(log, client, args, kwargs)
        given = _named(args, kwargs, "run_id key value timestamp step synchronous")
        if self._is_new(stage, client, given["run_id"], given["key"], given["value"]):
            log(**given | {"synchronous": True})
        return None if given.get("synchronous", True) else _done()

    def log_batch(self, log: Any, client: Any, args: Any, kwargs: Any) -> Any:
        if (stage := _stage_of_thread()) is None:
            return self.write(log, client, args, kwargs)
        given = _named(args, kwargs, "run_id metrics params tags synchronous")
        new = [
            each
            for each in given.get("metrics", ())
            if self._is_new(stage, client, given["run_id"], each.key, each.value)
        ]
        params = [
            p for p in given.get("params", ()) if (given["run_id"], p.key) not in self._params
        ]
        if not self._is_silent():
            log(**given | {"metrics": new, "params": params, "synchronous": True})
        return None if given.get("synchronous", True) else _done()

    # These follow the script's moments.

    def save(self) -> None:
        """Puts the counts where a snapshot finds them."""
        if self._created or self._logged:
            state = self._branch, self._created, self._logged, _active_runs()
            moments.state[_STATE] = json.dumps(state)

    def on_restored(self, frame: Any) -> None:
        """Notes the runs that the loop had started, and ends those that it had ended."""
        if _STATE in moments.state:
            mlflow = importlib.import_module("mlflow")
            *_, active = json.loads(moments.state[_STATE])
            if (stage := moments.stage()) and stage.is_fork:
                active = _forks_runs(stage, mlflow.MlflowClient()._tracking_client, active)
            while not set(_active_runs()) <= set(active):
                mlflow.end_run()
            self._to_reopen = [each for each in active if each not in _active_runs()]

    def catch_up(self) -> None:
        """Takes the snapshot's counts, and opens its runs. `metrics` has seen this moment first."""
        if (stage := moments.stage()) is None or not stage.step:
            return
        # With only the portable layer there are no counts, and after a rewind they do not hold.
        self._branch = stage.rewinds, stage.step
        if _STATE in moments.state:
            (rewinds, step), self._created, logged, _ = json.loads(moments.state[_STATE])
            if rewinds == stage.rewinds:
                self._branch, self._logged = (rewinds, step), Counter(logged)
        if _active_runs() or self._to_reopen:
            fluent = importlib.import_module("mlflow.tracking.fluent")
            client = fluent.MlflowClient()._tracking_client
            for run_id in _active_runs():
                self._go_on(client, run_id)
            for run_id in self._to_reopen:
                _run_stack().append(fluent.ActiveRun(self._go_on(client, run_id)))
            self._to_reopen = []

    def _is_silent(self) -> bool:
        stage = moments.stage()
        return stage is not None and (stage.is_private or metrics.is_restoring())

    def _is_new(self, stage: Stage, client: Any, run_id: str, key: str, value: Any) -> bool:
        """Counts and shows a value, and says whether it is to be sent."""
        metrics.show({key: value})
        if self._is_silent():
            return False
        if (name := f"{run_id} {key}") not in self._received:
            since_ms = self._since(stage, client, run_id)
            history = [] if since_ms is None else client.get_metric_history(run_id, key)
            self._received[name] = sum(each.timestamp >= since_ms for each in history)
        self._logged[name] += 1
        return self._logged[name] > self._received[name]

    def _since(self, stage: Stage, client: Any, run_id: str) -> int | None:
        """Returns the time from which the run's values are those that this rank counts."""
        if run_id not in self._since_ms:
            tag = "-".join(map(str, (f"tenure.since.{stage.run_id}", stage.rank, *self._branch)))
            found = client.get_run(run_id).data.tags.get(tag)
            if found is None:
                client.set_tag(run_id, tag, _after_last_value(client, run_id))
            self._since_ms[run_id] = found and int(found)
        return self._since_ms[run_id]

    def _go_on(self, client: Any, run_id: str) -> Any:
        """Returns a run that an earlier process has begun, and marks it as running."""
        from mlflow.entities import RunStatus

        if not self._is_silent():
            client.store.update_run_info(run_id, RunStatus.RUNNING, end_time=None, run_name=None)
        run = client.get_run(run_id)
        self._params.update((run_id, key) for key in run.data.params)
        return run


_layer = _MlflowRuns()


def install() -> None:
    wrapt.register_post_import_hook(_adapt, "mlflow.tracking._tracking_service.client")
    moments.restored.append(_layer.on_restored)
    moments.caught_up.append(_layer.catch_up)
    moments.step_ending.append(_layer.save)


def _adapt(module: ModuleType) -> None:
    wrap = functools.partial(wrapt.wrap_function_wrapper, module.TrackingServiceClient)
    for name in ("create_run", "get_run", "log_batch", "log_metric", "log_param"):
        wrap(name, getattr(_layer, name))
    for name in _WRITING.split():
        if hasattr(module.TrackingServiceClient, name):
            wrap(name, _layer.write)
    wrapt.wrap_function_wrapper(module.utils, "_tracking_store_registry.get_store", _get_store)


def _get_store(get: Any, registry: Any, args: Any, kwargs: Any) -> Any:
    """Has a store on the local disk treated like a server, which nothing takes back or hides."""
    if (stage := moments.stage()) and stage.is_standing_by:
        stage.await_takeover("at its first use of MLflow")
    if stage and not stage.is_private:
        given = _named(args, kwargs, "store_uri").get("store_uri")
        _leave_alone(given or sys.modules["mlflow"].get_tracking_uri())
        _end_run_at_exit()
    return get(*args, **kwargs)


@functools.cache
def _end_run_at_exit() -> None:
    """Adds MLflow's exit handler again, which a fork of the template has not inherited."""
    handler = importlib.import_module("mlflow.tracking.fluent")._safe_end_run
    atexit.unregister(handler)
    atexit.register(handler)


@functools.cache
def _leave_alone(uri: str) -> None:
    scheme, _, path, *_ = urllib.parse.urlparse(uri)
    if scheme == "sqlite":
        Interception.leave_alone(os.path.abspath(path[1:]))
    elif scheme in ("", "file"):
        Interception.leave_alone(os.path.join(os.path.abspath(path), ""))


def _forks_runs(stage: Stage, client: Any, run_ids: list[str]) -> list[str]:
    """Returns the fork's own run for each of these nested ones, and creates those that it lacks."""
    own: list[str] = []
    for run_id in run_ids:
        run = client.get_run(run_id)
        name = renamed_for(stage, run.data.tags.get(_NAME_TAG, ""))
        if name != run.data.tags.get(_NAME_TAG, ""):
            experiment = run.info.experiment_id
            if found := client.search_runs([experiment], f"tags.`{_NAME_TAG}` = '{name}'"):
                run_id = found[0].info.run_id
            elif stage.is_private:
                run_id = name
            else:
                tags = run.data.tags | {_NAME_TAG: name}
                if own and _PARENT_TAG in tags:
                    tags[_PARENT_TAG] = own[-1]
                run_id = client.create_run.__wrapped__(experiment, tags=tags).info.run_id
        own.append(run_id)
    return own


def _stage_of_thread() -> Stage | None:
    """Returns None in another thread, such as the one that logs system metrics by the clock."""
    return moments.stage() if threading.current_thread() is threading.main_thread() else None


def _named(args: Any, kwargs: Any, parameters: str) -> dict[str, Any]:
    return dict(zip(parameters.split(), args, strict=False), **kwargs)


def _made_up(name: str) -> Any:
    """Returns what a private process gets for a run that it must not create."""
    from mlflow.entities import Run, RunData, RunInfo

    return Run(RunInfo(name, "0", "", "RUNNING", 0, None, "active", ""), RunData())


def _run_stack() -> list[Any]:
    """Returns MLflow's own list of the runs that `start_run` has opened."""
    stack: Any = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_run_stack", [])
    return stack if isinstance(stack, list) else stack.get()  # From 2.18 each thread has its own.


def _active_runs() -> list[str]:
    return [run.info.run_id for run in _run_stack()]


def _after_last_value(client: Any, run_id: str) -> int:
    histories = (client.get_metric_history(run_id, k) for k in client.get_run(run_id).data.metrics)
    return 1 + max((each.timestamp for history in histories for each in history), default=0)


def _done() -> Any:
    """Returns what an asynchronous call does, with nothing left to wait for."""
    from mlflow.utils.async_logging.run_operations import RunOperations

    return RunOperations([])  # type: ignore[no-untyped-call]
