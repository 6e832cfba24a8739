"""This module defines `EvaluationPhase`, which a job's `evaluate` function is called with.

An evaluation set is cut into groups, which the ranks take in turn. What the mapped function returns
for a group is its *row*. Each row is also sent to the supervisor as soon as it is finished, so that
an evaluation that is interrupted does not compute it again.
"""

import contextlib
import itertools
import math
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
from tenure.loop.revising import revise
from tenure.state.objects import persistent_buffers
from tenure.state.pieces import local

Row = TypeVar("Row")
# A stream's end shows only when a group comes back empty, so this many are asked for at a time.
_GROUPS_AT_A_TIME = 32


class EvaluationPhase:
    """An `EvaluationPhase` maps functions over the job's evaluation sets, on all ranks together.

    If the job's `Evaluation` has several named sets, choose one with `evaluation[name]`. Iterating
    over the object gives their names.

    An evaluation that is interrupted calls `evaluate` again, from the state that the run had before
    it. So `evaluate` may change any state, such as a plateau scheduler, and does so exactly once.

    ```python
    def evaluate(evaluation):
        correct = evaluation.map(lambda batch: count_correct(model, batch))
        run.log(accuracy=sum(correct) / evaluation.size)


    for step in run.steps(evaluate):
        ...
    ```

    Attributes:
        step: The step that this evaluation follows. It is 0 for the initial evaluation.
    """

    def __init__(
        self,
        context: RankContext,
        batches: BatchSource,
        channel: CommitChannel,
        calls: MapCalls,
        name: str | None = None,
    ) -> None:
        self.step = context.position.step
        self._context = context
        self._sizes = context.assignment.lengths.sets
        self._lanes = context.assignment.lengths.lanes
        self._name = name
        self._calls = calls
        self._batches = batches
        self._channel = channel

    def __getitem__(self, name: str) -> "EvaluationPhase":
        """Returns the same evaluation, for the set of this name."""
        if name not in self._sizes:
            raise JobError(f"there is no evaluation set {name!r}, only {list(self._sizes)}")
        return EvaluationPhase(self._context, self._batches, self._channel, self._calls, name)

    def __iter__(self) -> Iterator[str]:
        """Yields the names of the evaluation sets."""
        return iter(self._sizes)

    @property
    def size(self) -> int | Any:
        """How many samples the set has. For a stream it is None until `map` has counted them."""
        return self._sizes[self._source()] or self._calls.counted.get(self._source())

    def map(self, fn: Callable[[Any], Row]) -> list[Row]:
        """Calls `fn(batch)` for every batch of the set, and returns the results in order.

        The ranks share out the batches, and each gets all the results. Call it several times or not
        at all, but alike on every rank. Each sample counts once, and the last batch may be short.
        `fn` runs under `no_grad`, with every module in eval mode and with rank 0's buffers. The
        modes and buffers are put back afterwards.

        Only what `fn` returns counts: after a restart it is not called for the batches that it had
        finished, unless the code has changed. To survive an error in `fn`, catch it inside `fn`. A
        rank that skips a call, or catches an error that only it had, fails the run.

        Args:
            fn: A function of one batch, which is on `run.device`. Its result must pickle, and may
                hold tensors. It must use no collectives but those of a sharded model.

        Raises:
            JobError: If the evaluation is over, no set was chosen among several, a result does not
                pickle, or the ranks disagree on their calls.
        """
        context, source = self._context, self._source()
        call = self._calls.begin()
        if (
            context.position.evaluated
            or context.position.step != self.step
            or not context.job.evaluation
        ):
            raise JobError(
                f"the evaluation after step {self.step} is over; call evaluation.map only inside "
                "the function that you gave to run.steps()"
            )
        self._calls.meet(call, source)  # This must precede the collective that shares the buffers.
        revise(context, is_training=False)
        try:
            with torch.no_grad(), _in_eval_mode(context, fn):
                if source in self._lanes:
                    keys = self._map_lanes(fn, call, self._lanes[source])
                else:
                    keys = self._map_groups(fn, call, context.job.evaluation.batch_size)
                if context.lockstep.is_on:
                    self._make_borrowed_passes(fn)
        except Exception:
            if context.lockstep.is_on:
                self._calls.give_up()
                raise
            self._calls.meet(call, source, failed=True)
            raise
        self._calls.meet(call, source)
        by_rank = context.group.gather([(key.group, context.rows.pop(key)) for key in keys])
        # What `evaluate` draws next must not depend on which groups this process has computed.
        context.seeding.seed("mapped", self.step, call)
        groups = [unpack_copy(row) for _, row in sorted(itertools.chain(*by_rank))]
        self._calls.counted[source] = sum(size for size, _ in groups)
        return [row for size, row in groups if size]

    def _own_share(self, count: int) -> range:
        """Returns which of so many groups or lanes this rank reads.

        Of the ranks that make one replica, only the first reads. The others borrow its batches.
        """
        group = self._context.group
        replica, place = divmod(group.rank, group.model_parallel)
        return range(replica, count, group.replicas) if place == 0 else range(0)

    def _join_pass(self, own: tuple[Any, RowKey] | None) -> tuple[Any, RowKey] | None:
        """Meets the other ranks before a forward pass in lockstep, and lends `own` if need be.

        Returns the batch to use with its key, or None once no rank has one of its own.
        """
        context = self._context
        with context.heartbeat.paused():
            answers = context.group.exchange([own is not None], self._channel.idle)
        has_batch = [bool(answer) for (answer,) in answers]
        return context.lockstep.even_out(own, has_batch) if any(has_batch) else None

    def _make_borrowed_passes(self, fn: Callable[[Any], Any]) -> None:
        """Runs `fn` on other ranks' batches, and drops the results, until all have finished."""
        context, clock = self._context, Clock.FIRST_GROUP
        while borrowed := self._join_pass(None):
            batch, key = borrowed
            context.heartbeat.begin(clock, self.step)
            context.heartbeat.phase = Phase.EVALUATION
            clock = Clock.GROUP
            context.seeding.seed("group", *key)
            context.is_borrowing = True
            try:
                fn(batch)
            finally:
                context.is_borrowing = False
                context.heartbeat.rest()

    def _map_groups(self, fn: Callable[[Any], Any], call: int, size: int) -> list[RowKey]:
        """Computes this rank's rows of an indexed set, and returns their keys."""
        source = self._source()
        groups = split(range(self._sizes[source] or 0), size)
        keys = [RowKey(self.step, call, source, at) for at in self._own_share(len(groups))]
        self._compute(fn, {key: groups[key.group] for key in keys})
        return keys

    def _map_lanes(self, fn: Callable[[Any], Any], call: int, lanes: int) -> list[RowKey]:
        """Computes this rank's rows of a streamed set, and returns their keys.

        A lane can be read only in order, so it belongs to one rank. The lanes' groups take turns:
        a lane's group of some turn has the ID `turn * lanes + lane`.
        """
        source, rows = self._source(), self._context.rows
        keys: list[RowKey] = []
        open_lanes = list(self._own_share(lanes))
        next_turn = 0
        while open_lanes:
            turns = range(next_turn, next_turn + math.ceil(_GROUPS_AT_A_TIME / len(open_lanes)))
            next_turn = turns.stop
            ids = [turn * lanes + lane for turn in turns for lane in open_lanes]
            groups = {RowKey(self.step, call, source, n): range(n, n + 1) for n in ids}
            self._compute(fn, groups)
            keys += groups
            last_turn = keys[-len(open_lanes) :]
            open_lanes = [key.group % lanes for key in last_turn if _size_of(rows[key])]
        return keys

    def _compute(self, fn: Callable[[Any], Any], groups: dict[RowKey, range]) -> None:
        """Runs `fn` on each of these groups that has no row yet, and reports the new rows."""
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
                            self._join_pass((batch, key))
                        row = fn(batch)
                    context.rows[key] = _pack(group.size, row)
                finally:
                    context.heartbeat.rest()
                self._channel.report(RowFinished(key, context.rows[key]))

    def _source(self) -> str:
        """Returns the name of the chosen set, or of the only one."""
        if self._name is None and len(self._sizes) > 1:
            raise JobError(f"choose a set, as in evaluation[{next(iter(self._sizes))!r}]")
        return self._name or next(iter(self._sizes))


def _pack(size: int, row: object) -> bytes:
    """Packs a row together with the number of samples in its group."""
    try:
        return bytes(Packed((size, row)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise JobError(f"what evaluation.map's function returns must pickle: {error}") from None


def _size_of(packed: bytes) -> int:
    """Returns how many samples the group of a packed row had."""
    size: int = unpack_copy(packed)[0]
    return size


@contextlib.contextmanager
def _in_eval_mode(context: RankContext, fn: Callable[[Any], Any]) -> Iterator[None]:
    """Puts all modules in eval mode and gives the models rank 0's buffers, and then undoes both."""
    kept = context.kept
    reached = [*kept.modules_in_reach(fn), *context.group.models]
    inner = {child for module in reached for child in module.children()}
    roots = [module for module in reached if module not in inner]
    modes = {module: module.training for root in roots for module in root.modules()}
    common = [
        *(m for m in kept.common_objects() if isinstance(m, torch.nn.Module)),
        *context.group.models,
    ]
    saved_buffers = [
        (module, name, buffer, buffer.clone())
        for module in dict.fromkeys(module for root in common for module in root.modules())
        for name, buffer in persistent_buffers(module)
    ]
    own = (context.kept.objects[name] for name in context.kept.per_rank)
    per_rank = {m for root in own if isinstance(root, torch.nn.Module) for m in root.modules()}
    context.group.broadcast(
        buffer
        for module, _, buffer, _ in saved_buffers
        if module not in per_rank and local(buffer) is buffer  # A DTensor differs by rank.
    )
    for root in roots:
        root.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            if module.training != training:
                module.train(training)  # It may have more to undo, as a merged LoRA layer does.
        for module, training in modes.items():
            # `train` is recursive, so a module with two parents has followed the later of them.
            module.training = training
        for module, name, buffer, before in saved_buffers:
            module._buffers[name] = buffer.copy_(before)
