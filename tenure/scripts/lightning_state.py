"""This module saves and restores what Lightning's loop holds between two batches.

That is its counters, and the running sums of `self.log`. Lightning's own way of resuming would not
be exact, since it guesses the place from the counters and drops the sums.
"""

from collections.abc import Iterator
from typing import Any

from tenure.job.dataloaders import is_a
from tenure.scripts.supervision import Supervision
from tenure.scripts.wrapping import Call, intercept, part

_RESULTS = "trainer.connectors.logger_connector.result"
_SUMS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")
_SHOWN = ("_progress_bar_metrics", "_logged_metrics", "_callback_metrics", "_first_loop_iter")


class LoopState:
    """Presents the state of a Lightning fit loop as an object that `run.keep` can take."""

    def __init__(self, package: str, trainer: Any, supervision: Supervision) -> None:
        self.saved_paths: set[str] = set()
        self._package, self._trainer, self._supervision = package, trainer, supervision
        self._loop = trainer.fit_loop.epoch_loop
        self._restored: set[str] = set()
        intercept(self._loop._results, "log", self._log)

    def state_dict(self) -> dict[str, Any]:
        connector = self._trainer._logger_connector
        return {
            "progress": {path: each.state_dict() for path, each in self._progress()},
            "stepped": self._loop._batches_that_stepped,
            "should_stop": self._trainer.should_stop,
            "results": {key: _plain(result) for key, result in self._loop._results.items()},
            "shown": {name: getattr(connector, name) for name in _SHOWN},
            "saved_paths": sorted(self.saved_paths),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for path, each in self._progress():
            each.load_state_dict(state["progress"][path])
        self._loop._batches_that_stepped = state["stepped"]
        self._trainer.should_stop = state["should_stop"]
        self._loop._results.clear()
        self._loop._results.update({k: self._result(v) for k, v in state["results"].items()})
        self._restored = set(state["results"])
        vars(self._trainer._logger_connector).update(state["shown"])
        self.saved_paths.clear()
        self.saved_paths.update(state["saved_paths"])

    def settle(self) -> bool:
        """Follows a restore. False if the next epoch has yet to begin."""
        supervision, trainer = self._supervision, self._trainer
        trainer.lightning_module._metric_attributes = None  # It goes by the metrics' `id`.
        if supervision.has_ended:
            trainer.should_stop = False
            if supervision.ends_epoch:
                return False
            epochs = trainer.fit_loop.epoch_progress  # It had counted the epoch as complete.
            for counter in (epochs.total, epochs.current):
                counter.processed = counter.completed = counter.started - 1
        counter = self._loop.batch_progress.current  # Other ranks may have made these steps.
        vars(counter).update(
            dict.fromkeys(vars(counter), supervision.epoch_steps * supervision.accumulation)
        )
        return True

    def skip_step(self) -> None:
        """The step counts, so a validation that is due after it still comes."""
        supervision, loop, fit_loop = self._supervision, self._loop, self._trainer.fit_loop
        for counter in (loop.batch_progress.total, loop.batch_progress.current):
            vars(counter).update(
                {k: n + supervision.step_batches for k, n in vars(counter).items()}
            )
        fit_loop._data_fetcher.fetched += supervision.step_batches
        fit_loop._data_fetcher.done = loop.batch_progress.is_last_batch = supervision.ends_epoch
        updates = loop.automatic_optimization.optim_progress.optimizer.step
        updates.increment_ready()
        updates.increment_completed()
        if supervision.ends_epoch:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _progress(self, loop: Any = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in vars(loop or self._trainer.fit_loop).items():
            if is_a(value, "_BaseProgress"):
                yield prefix + name, value
            elif is_a(value, "_Loop"):
                yield from self._progress(value, f"{prefix}{name}.")

    def _result(self, plain: dict[str, Any]) -> Any:
        meta = part(self._package, f"{_RESULTS}:_Metadata")(**plain["meta"])
        reduce = self._trainer.strategy.reduce
        meta.sync = part(self._package, f"{_RESULTS}:_Sync")(reduce, *plain["sync"])
        result = part(self._package, f"{_RESULTS}:_ResultMetric")(meta, plain["is_tensor"])
        vars(result).update(plain["sums"])
        return result

    def _log(self, call: Call) -> None:
        """New code may log a name with other options, which Lightning would refuse."""
        key = ".".join(call.args[:2])
        is_restored = key in self._restored
        self._restored.discard(key)
        try:
            call()
        except Exception:
            if not is_restored:
                raise
            del call.owner[key]
            call()


def _plain(result: Any) -> dict[str, Any]:
    meta, sync = dict(vars(result.meta)), result.meta.sync
    del meta["_sync"]
    meta["reduce_fx"] = meta["reduce_fx"].__name__
    return {
        "meta": meta,
        "sync": (sync.should, sync.rank_zero_only),
        "is_tensor": result.is_tensor,
        "sums": {name: value for name, value in vars(result).items() if name in _SUMS},
    }
