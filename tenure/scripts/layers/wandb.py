"""This layer keeps a script in one W&B run through restarts, and gives that run each row once.

W&B numbers a run's rows with `_step`. A `_RunRows` counts them as the plain script would, and is
part of each snapshot. A new process finds out how many rows W&B has. It leaves out those that the
script logs again, and sends again those that a killed process had not passed on.

Invariants:
- W&B gets only whole rows, each with its number. So it either has a row or lacks it.
- A standby waits at `wandb.init`. A private process gets a run that is disabled.
- W&B cannot take rows back. So after a rewind the script goes on in a run with another ID.
- A fork has runs of its own, even where the script names the ID.
"""

import atexit
import glob
import importlib
import json
import os
import struct
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import wrapt

from tenure.files.interception import Interception, interception
from tenure.scripts import moments
from tenure.scripts.layers import metrics
from tenure.scripts.stage import Stage, renamed_for
from tenure.state.tracking.savers import reporting

_STATE = "wandb"
_PLACING = ("dir", "entity", "group", "job_type", "mode", "name", "project")
"""The arguments of `wandb.init` that are needed to open a run again."""
_BLOCK_BYTES = 32768
"""W&B writes its file in blocks of this size. The recent rows are kept in pieces of it too."""
_MOST_PIECES = 16


class _RunRows:
    """The rows that the script has logged to one run, and how many of them W&B has."""

    def __init__(self, run: Any, received: int) -> None:
        self.run = run
        self.received = received
        """The number of the first row that W&B lacks."""
        self.step = 0
        """The number of the row that the script is filling."""
        self._row: dict[str, Any] = {}
        self._recent: deque[str] = deque([""], _MOST_PIECES)
        """The numbers and texts of the last rows, as lines of JSON."""

    def add(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> None:
        """Does what `Run.log` does."""
        if step is not None and step < self.step:
            message = f"Tried to log to step {step}, before the current step. This is ignored."
            sys.modules["wandb"].termwarn(message)
            return
        if step is not None and step > self.step:
            self.end_row()
            self.step = int(step)
        self._row |= _copied(data)
        if commit or (commit is None and step is None):
            self.end_row()
            self.step += 1

    def end_row(self) -> None:
        row, self._row = self._row, {}
        if not row:
            return
        if len(self._recent[-1]) > _BLOCK_BYTES:
            self._recent.append("")
        self._recent[-1] += json.dumps([self.step, _plain_part(row)]) + "\n"
        if not metrics.is_restoring():
            self._send(self.step, row)

    def saved(self) -> tuple[Any, ...]:
        return self.step, json.dumps(_plain_part(self._row)), tuple(self._recent)

    def go_on(self, saved: tuple[Any, ...] | None) -> None:
        """Takes the state of a snapshot, and sends the rows before it that W&B lacks."""
        if saved is None:  # Only the portable layer has been restored.
            self.step, self._row = self.received, {}
            return
        self.step, row, recent = saved
        self._row, self._recent = json.loads(row), deque(recent, _MOST_PIECES)
        for line in "".join(recent).splitlines():
            self._send(*json.loads(line))

    def _send(self, step: int, row: dict[str, Any]) -> None:
        if step >= self.received and row and not self.run.disabled:
            self.run._log(row, step, True)
            self.received = step + 1


class _WandbRuns:
    """Follows the W&B runs of one process."""

    def __init__(self) -> None:
        self._histories: dict[str, _RunRows] = {}
        """Those of the open runs, by the ID that each had before any rewind."""
        self._opened = 0
        """How many runs the script has opened. A run with no ID of its own is named by that."""
        self._reopened: list[Any] = []
        """The runs that the loop had opened, and that the restore has opened again."""
        self._has_changed = False

    def init(self, init: Any, _: None, args: Any, kwargs: Any) -> Any:
        """Stands in for `wandb.init`, as `log` and `finish` do for a run's methods."""
        if (stage := moments.stage()) is None:
            return init(*args, **kwargs)
        if stage.is_standing_by:
            stage.await_takeover("at wandb.init")
        given = _given_id(kwargs)
        if self._reopened and not given:
            return self._reopened.pop(0)  # This is the header of a `with` around the boundary.
        name = given or f"{stage.run_id}-{stage.rank}-{self._opened}"
        with interception.paused():
            run = init(*args, **kwargs | _continuing(stage, name, kwargs))
        if run not in reporting.recipes:  # W&B may have returned the run that was open already.
            self._opened += 1
            self._follow(name, run, is_the_scripts=bool(given))
            options = {key: str(kwargs[key]) for key in _PLACING if kwargs.get(key)}
            is_global = run is sys.modules["wandb"].run
            options["reinit"] = "finish_previous" if is_global else "create_new"
            reporting.recipes[run] = reopened_run, (name, tuple(options.items()))
        return run

    def reopen(self, name: str, options: dict[str, str]) -> Any:
        if stage := moments.stage():
            name = renamed_for(stage, name)
        if name not in self._histories:
            self._reopened.append(importlib.import_module("wandb").init(id=name, **options))
        return self._histories[name].run

    def log(self, log: Any, run: Any, args: Any, kwargs: Any) -> None:
        data, step, commit = _log_arguments(*args, **kwargs)
        if not (isinstance(data, Mapping) and all(isinstance(key, str) for key in data)):
            log(*args, **kwargs)  # This raises the right error.
            return
        metrics.show(data)
        history = self._history_of(run)
        if history is None or run.disabled:
            log(*args, **kwargs)
        if history is not None:
            history.add(data, step, commit)
            self._has_changed = True

    def step_of(self, run: Any) -> int | None:
        history = self._history_of(run)
        return None if history is None else history.step

    def finish(self, finish: Any, run: Any, args: Any, kwargs: Any) -> Any:
        if history := self._history_of(run):
            history.end_row()
            self._histories = {k: v for k, v in self._histories.items() if v is not history}
            self._has_changed = True
        reporting.recipes.pop(run, None)
        return finish(*args, **kwargs)

    def end_rows(self) -> None:
        """Sends the last rows of a script that ends without finishing its runs."""
        if moments.stage():
            for history in self._histories.values():
                history.end_row()

    def save(self) -> None:
        """Puts the state where a snapshot finds it. The runs are in it to be opened again."""
        if self._has_changed:
            self._has_changed = False
            runs = tuple((name, each.run, each.saved()) for name, each in self._histories.items())
            moments.state[_STATE] = self._opened, runs

    def catch_up(self) -> None:
        """Takes the snapshot's state, once the script has stopped repeating what came before."""
        if (stage := moments.stage()) and stage.step:
            self._opened, runs = moments.state.get(_STATE, (self._opened, ()))
            saved = {renamed_for(stage, name): state for name, _, state in runs}
            for name, history in self._histories.items():
                history.go_on(saved.get(name))
        self._reopened.clear()

    def halt(self) -> None:
        """Has W&B write or upload its queue. A row that is not whole stays in the snapshot."""
        histories, self._histories = self._histories, {}
        for history in histories.values():
            history.run.finish()

    def _follow(self, name: str, run: Any, is_the_scripts: bool) -> None:
        history = self._histories[name] = _RunRows(run, _rows_received(run))
        if run.disabled:
            self._follow_disabled(run)
        else:
            Interception.leave_alone(os.path.join(run.settings.wandb_dir, ""))
            if is_the_scripts and not run.offline and not metrics.is_restoring():
                history.step = history.received  # The script itself continues an earlier run.
        self._has_changed = True
        atexit.register(self.end_rows)  # It then runs before the handler that W&B has just added.

    def _follow_disabled(self, run: Any) -> None:
        """Counts the rows of a rewind's replay too, since the run goes on from its snapshot.

        Such a run has methods of its own, which do nothing.
        """
        log, finish = run.log, run.finish
        run.log = lambda *args, **kwargs: self.log(log, run, args, kwargs)
        run.finish = lambda *args, **kwargs: self.finish(finish, run, args, kwargs)
        if run is (wandb := sys.modules["wandb"]).run:
            vars(wandb)["log"] = run.log

    def _history_of(self, run: Any) -> _RunRows | None:
        """Returns None in a forked process too, and for a run whose rows W&B numbers itself."""
        found = next((each for each in self._histories.values() if each.run is run), None)
        if found is None or moments.stage() is None:
            return None
        return None if sys.modules["wandb"].patched["tensorboard"] or _is_shared(run) else found


_layer = _WandbRuns()


def reopened_run(name: str, options: tuple[tuple[str, str], ...]) -> Any:
    """The recipe of a run. The set-up may have opened it already."""
    return _layer.reopen(name, dict(options))


def install() -> None:
    wrapt.register_post_import_hook(_adapt, "wandb")
    moments.caught_up.append(_layer.catch_up)
    moments.step_ending.append(_layer.save)
    moments.halting.append(_layer.halt)


def _adapt(wandb: ModuleType) -> None:
    run_type = wandb.sdk.wandb_run.Run
    wrapt.wrap_function_wrapper(wandb, "init", _layer.init)
    wrapt.wrap_function_wrapper(run_type, "log", _layer.log)
    wrapt.wrap_function_wrapper(run_type, "_finish", _layer.finish)
    own_step = run_type.step.fget

    def step(run: Any) -> Any:
        counted = _layer.step_of(run)
        return own_step(run) if counted is None else counted

    run_type.step = property(step)


def _log_arguments(
    data: Any, step: int | None = None, commit: bool | None = None
) -> tuple[Any, int | None, bool | None]:
    return data, step, commit


def _is_shared(run: Any) -> bool:
    return bool(run._settings.mode == "shared")


def _given_id(options: Mapping[str, Any]) -> str | None:
    settings = options.get("settings") or {}
    in_settings = settings.get("run_id") if isinstance(settings, dict) else settings.run_id
    rewound = str(options.get("resume_from") or "").partition("?")[0]
    return options.get("id") or in_settings or os.environ.get("WANDB_RUN_ID") or rewound


def _continuing(stage: Stage, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `wandb.init` that lead each of a run's processes to one W&B run."""
    if stage.is_private:
        return {"mode": "disabled"}
    if stage.is_fork and not name.startswith(stage.run_id):
        name = f"{name}-fork-{stage.run_id}"
    chosen: dict[str, Any] = {"id": f"{name}-rewound-{stage.rewinds}" if stage.rewinds else name}
    says_where = any(options.get(key) for key in ("resume", "fork_from", "resume_from"))
    if stage.highest_step or stage.rewinds or stage.is_fork or not says_where:
        chosen |= {"resume": "allow", "fork_from": None, "resume_from": None}
    return chosen


def _copied(data: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row that the script can no longer change, with plain numbers for its tensors."""

    def copied(value: Any) -> Any:
        if isinstance(value, dict):
            return _copied(value)
        if hasattr(value, "item") and metrics.is_number(value):
            return value.item()
        return list(value) if type(value) is list else value

    return {key: copied(value) for key, value in data.items()}


def _plain_part(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row without its images, tables and other media."""
    return {
        key: _plain_part(value) if isinstance(value, dict) else value
        for key, value in row.items()
        if isinstance(key, str) and isinstance(value, dict | str | int | float | None)
    }


def _rows_received(run: Any) -> int:
    """Returns the number of the first row that the server lacks, or an offline run's files."""
    if run.disabled or not run.offline:
        return 0 if run.disabled else int(run.step)
    record_type = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
    home, name = glob.escape(run.settings.wandb_dir), glob.escape(run.id)
    count = 0
    for path in glob.glob(os.path.join(home, "offline-run-*", f"run-{name}.wandb")):
        for data in _last_records(path):
            for item in record_type.FromString(data).history.item:
                if item.key == "_step" or list(item.nested_key) == ["_step"]:
                    count = max(count, int(json.loads(item.value_json)) + 1)
    return count


def _last_records(path: str) -> Iterator[bytes]:
    """Yields the whole records near the end of a file of W&B's, for which it has no reader.

    The file is a LevelDB log behind a header of 7 bytes. Each block holds parts of records.
    """
    with open(path, "rb") as file:
        blocks = os.fstat(file.fileno()).st_size // _BLOCK_BYTES
        start = file.seek(max(blocks - 8 * _MOST_PIECES, 0) * _BLOCK_BYTES)
        data = file.read()
    at, record = 0 if start else 7, None
    while True:
        if (left := -at % _BLOCK_BYTES) < 7:
            at += left
        if at + 7 > len(data):
            return
        _, size, kind = struct.unpack_from("<IHB", data, at)
        part, at = data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 2):  # This is a whole record, or the first part of one.
            record = part
        elif record is not None:
            record += part
        if kind in (1, 4) and record is not None and len(part) == size:
            yield record
