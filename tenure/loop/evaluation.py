"""What `evaluate` is given: a way to map a function over an evaluation set, on all ranks."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from tenure.actors.phases import Clock, Phase
from tenure.data.packing import Packed, unpack_copy
from tenure.job.errors import JobError
from tenure.job.schedule import split
from tenure.loop.calls import MapCalls
from tenure.loop.context import RankContext
from tenure.loop.interfaces import BatchSource, CommitChannel
from tenure.loop.protocol import RowFinished, RowKey
from tenure.state.objects import persistent_buffers
from tenure.state.shards import local

Row = TypeVar("Row")
_GROUPS_AT_A_TIME = 32  # Of a stream, whose end shows only when a group comes back empty.


class EvaluationPhase:
    def __init__(
        self,
        context: RankContext,
        batches: BatchSource,
        channel: CommitChannel,
        calls: MapCalls,
        name: str | None = None,
    ) -> None:
        self.step = context.position.step
        """The step after which this evaluation runs; 0 for the initial one."""
        self._context = context
        self._sizes = context.assignment.lengths.sets
        self._lanes = context.assignment.lengths.lanes
        self._name = name
        self._calls = calls
        self._batches = batches
        self._channel = channel

    def __getitem__(self, name: str) -> "EvaluationPhase":
        if name not in self._sizes:
            raise JobError(f"there is no evaluation set {name!r}, only {list(self._sizes)}")
        return EvaluationPhase(self._context, self._batches, self._channel, self._calls, name)

    def __iter__(self) -> Iterator[str]:
        """The names of the sets."""
        return iter(self._sizes)

    @property
    def size(self) -> int | Any:
        """How many samples the set has. For a stream that is None until it has been mapped."""
        return self._sizes[self._source()] or self._calls.counted.get(self._source())

    def map(self, fn: Callable[[Any], Row]) -> list[Row]:
        """`fn(batch)` for every group of the set, in order, on every rank.

        Only what `fn` returns counts: after a restart it is not called for groups that it finished.
        """
        context, source, call = self._context, self._source(), self._calls.begin()
        if (
            context.position.evaluated
            or context.position.step != self.step
            or not context.job.evaluation
        ):
            raise JobError(f"the evaluation after step {self.step} is over")
        self._calls.meet(call, source)  # Before the buffers are shared.
        try:
            with torch.no_grad(), _in_eval_mode(context):
                if source in self._lanes:
                    keys = self._map_lanes(fn, call, self._lanes[source])
                else:
                    keys = self._map_groups(fn, call, context.job.evaluation.batch_size)
                if context.lockstep.is_on:
                    self._keep_company(fn)
        except Exception:
            if context.lockstep.is_on:
                self._calls.give_up()
                raise
            self._calls.meet(call, source, failed=True)
            raise
        self._calls.meet(call, source)
        by_rank = context.group.gather([(key.group, context.rows.pop(key)) for key in keys])
        context.seeding.seed("mapped", self.step, call)  # Alike, whichever groups were reused.
        groups = [unpack_copy(row) for _, row in sorted(itertools.chain(*by_rank))]
        self._calls.counted[source] = sum(size for size, _ in groups)
        return [row for size, row in groups if size]

    def _own(self, count: int) -> range:
        """Of the ranks that share a model, the first reads the groups and keeps the rows."""
        assignment = self._context.assignment
        replica, place = divmod(self._context.group.rank, assignment.model_parallel)
        return range(replica, 0 if place else count, assignment.replicas)

    def _turn(self, own: tuple[Any, RowKey] | None) -> tuple[Any, RowKey] | None:
        """The batch for the ranks' next pass together. None once no rank has any."""
        context = self._context
        with context.heartbeat.paused():
            has = [
                bool(n) for (n,) in context.group.exchange([own is not None], self._channel.idle)
            ]
        return context.lockstep.even_out(own, has) if any(has) else None

    def _keep_company(self, fn: Callable[[Any], Any]) -> None:
        context, clock = self._context, Clock.FIRST_GROUP
        while borrowed := self._turn(None):
            context.heartbeat.begin(clock, self.step)
            context.heartbeat.phase, clock = Phase.EVALUATION, Clock.GROUP
            context.seeding.seed("group", *borrowed[1])
            context.is_borrowing = True
            try:
                fn(borrowed[0])
            finally:
                context.is_borrowing = False
                context.heartbeat.rest()

    def _map_groups(self, fn: Callable[[Any], Any], call: int, size: int) -> list[RowKey]:
        source = self._source()
        groups = split(range(self._sizes[source] or 0), size)
        keys = [RowKey(self.step, call, source, at) for at in self._own(len(groups))]
        self._compute(fn, {key: groups[key.group] for key in keys})
        return keys

    def _map_lanes(self, fn: Callable[[Any], Any], call: int, lanes: int) -> list[RowKey]:
        """Each lane has one rank, since a lane can be read only in order."""
        context, keys, turn = self._context, list[RowKey](), 0
        own = list(self._own(lanes))
        while own:
            turns = range(turn, turn := turn + -(-_GROUPS_AT_A_TIME // len(own)))
            ids = [each * lanes + lane for each in turns for lane in own]
            groups = {RowKey(self.step, call, self._source(), n): range(n, n + 1) for n in ids}
            self._compute(fn, groups)
            keys += groups
            last = keys[-len(own) :]
            own = [key.group % lanes for key in last if unpack_copy(context.rows[key])[0]]
        return keys

    def _compute(self, fn: Callable[[Any], Any], groups: dict[RowKey, range]) -> None:
        context, source = self._context, self._source()
        keys = [key for key in groups if key not in context.rows]
        staged = self._batches.groups(source, {key: groups[key] for key in keys})
        with contextlib.closing(staged):
            for key, group in zip(keys, staged, strict=True):
                context.heartbeat.begin(
                    Clock.FIRST_GROUP if key is keys[0] else Clock.GROUP, self.step
                )
                try:
                    row = None
                    if group.size:
                        batch = context.deliver(source, group, "group", *key)
                        context.heartbeat.phase = Phase.EVALUATION
                        if context.lockstep.is_on:
                            self._turn((batch, key))
                        row = fn(batch)
                    context.rows[key] = _pack((group.size, row))
                finally:
                    context.heartbeat.rest()
                self._channel.report(RowFinished(key, context.rows[key]))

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
def _in_eval_mode(context: RankContext) -> Iterator[None]:
    roots = [*context.kept.of_type(torch.nn.Module), *context.group.models]
    modes = {module: module.training for root in roots for module in root.modules()}
    places = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in persistent_buffers(module)
    ]
    own = (context.kept.objects[name] for name in context.kept.per_rank)
    apart = {part for root in own if isinstance(root, torch.nn.Module) for part in root.modules()}
    context.group.broadcast(b for m, _, b, _ in places if m not in apart and local(b) is b)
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
