"""What `evaluate` is given: a way to map a function over an evaluation set, on all ranks."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ..data.packing import Packed, unpack_copy
from ..errors import JobError
from ..phases import Clock, Phase
from ..schedule import split
from ..state.objects import persistent_buffers
from .backend import Backend
from .calls import Calls
from .protocol import RowFinished, RowKey

Row = TypeVar("Row")


class EvaluationPhase:
    def __init__(
        self, backend: Backend, name: str | None = None, calls: Calls | None = None
    ) -> None:
        self.step = backend.position.step
        """The step after which this evaluation runs; 0 for the initial one."""
        self._backend = backend
        self._sizes = backend.assignment.lengths.sets
        self._name = name
        self._calls = calls or Calls(backend)

    def __getitem__(self, name: str) -> "EvaluationPhase":
        if name not in self._sizes:
            raise JobError(f"there is no evaluation set {name!r}, only {list(self._sizes)}")
        return EvaluationPhase(self._backend, name, self._calls)

    def __iter__(self) -> Iterator[str]:
        """The names of the sets."""
        return iter(self._sizes)

    @property
    def size(self) -> int:
        """How many samples the set has."""
        return self._sizes[self._source()]

    def map(self, fn: Callable[[Any], Row]) -> list[Row]:
        """`fn(batch)` for every group of the set, in order, on every rank.

        Only what `fn` returns counts: after a restart it is not called for groups that it finished.
        """
        backend, source, call = self._backend, self._source(), self._calls.begin()
        if (
            backend.position.evaluated
            or backend.position.step != self.step
            or not backend.job.evaluation
        ):
            raise JobError(f"the evaluation after step {self.step} is over")
        groups = split(range(self.size), backend.job.evaluation.batch_size)
        own = range(backend.group.rank, len(groups), backend.group.ranks)
        keys = [RowKey(self.step, call, source, at) for at in own]
        self._calls.meet(call, source)  # Before the buffers are shared.
        try:
            with torch.no_grad(), _in_eval_mode(backend):
                self._compute(fn, [key for key in keys if key not in backend.rows], groups)
        except Exception:
            self._calls.meet(call, source, failed=True)
            raise
        self._calls.meet(call, source)
        by_rank = backend.group.gather([backend.rows.pop(key) for key in keys])
        backend.seed("mapped", self.step, call)  # Alike, whichever groups were reused.
        ranks = len(by_rank)
        return [unpack_copy(by_rank[at % ranks][at // ranks]) for at in range(len(groups))]

    def _close(self) -> None:
        self._calls.close()

    def _compute(self, fn: Callable[[Any], Any], keys: list[RowKey], groups: list[range]) -> None:
        backend, source = self._backend, self._source()
        staged = backend.groups(source, [groups[key.group] for key in keys])
        with contextlib.closing(staged):
            for key, group in zip(keys, staged, strict=True):
                backend.vitals.begin(
                    Clock.FIRST_GROUP if key is keys[0] else Clock.GROUP, self.step
                )
                try:
                    batch = backend.batch(source, group, "group", *key)
                    backend.vitals.phase = Phase.EVALUATION
                    backend.rows[key] = _pack(fn(batch))
                finally:
                    backend.vitals.rest()
                backend.report(RowFinished(key, backend.rows[key]))

    def _source(self) -> str:
        if self._name is None and len(self._sizes) > 1:
            raise JobError(f"choose a set, as in evaluation[{next(iter(self._sizes))!r}]")
        return self._name or next(iter(self._sizes))


def _pack(row: object) -> bytes:
    try:
        return bytes(Packed(row))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise JobError(f"what evaluation.map's function returns must pickle: {error}") from None


@contextlib.contextmanager
def _in_eval_mode(backend: Backend) -> Iterator[None]:
    roots = [*backend.kept.of_type(torch.nn.Module), *backend.group.models]
    modes = {module: module.training for root in roots for module in root.modules()}
    places = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in persistent_buffers(module)
    ]
    backend.group.broadcast(buffer for _, _, buffer, _ in places)
    for root in roots:
        root.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            if module.training != training:
                module.train(training)  # It may have more to undo, as a merged LoRA layer does.
        for module, training in modes.items():
            module.training = training  # One with two parents has followed the later of them.
        for module, name, buffer, before in places:
            module._buffers[name] = buffer.copy_(before)
