"""This module is a consumer's commit channel: its side of the protocol with the coordinator.

Among several ranks a step takes two exchanges. The rank says `Ready` once it has its samples, and
waits for `Go`. It says `Finished` after the update, and waits for `Agreed`. A lone rank has nobody
to agree with, so it only says `Finished`, and moves on without waiting.

Invariants:
- Snapshots are taken, and orders to halt are obeyed, only at a boundary: between two steps, or
  between two evaluation groups. An order that arrives elsewhere is only noted.
- A snapshot is a collective, so several ranks take it at the same point of the job's code: right
  after `Agreed`, or, if the order comes later than that, in the wait for the next `Go`.
- A rank has stopped reading a step's slots before it says `Finished`, as the commit may free them.
"""

import time
from collections.abc import Callable
from concurrent import futures

import attrs

from tenure.actors.collator.protocol import CollatorStarted
from tenure.actors.consumer.feed import Feed
from tenure.actors.consumer.meter import Meter
from tenure.actors.consumer.profiling import Profiling
from tenure.actors.consumer.protocol import (
    FirstStepTaken,
    Halted,
    RankSpec,
    SendWarmupBatch,
    SpareBuffer,
    StartProfile,
    TakeSnapshot,
)
from tenure.actors.consumer.snapshotter import Snapshotter
from tenure.actors.coordinator.protocol import (
    COORDINATOR,
    Agreed,
    Finished,
    Go,
    Halt,
    Ready,
    SnapshotNow,
)
from tenure.actors.ledger.protocol import Covered, Grant
from tenure.actors.phases import Phase
from tenure.actors.runtime.actor import Mailbox, Quit
from tenure.actors.template.protocol import Warned
from tenure.job.cursor import Shape
from tenure.job.kinds import SourceKind
from tenure.job.schedule import Position
from tenure.loop.context import Rank
from tenure.loop.interfaces import CommitRequest, Leave
from tenure.loop.protocol import Entered
from tenure.loop.work import Work
from tenure.state.buffers import as_siblings
from tenure.state.shards import Shards

COLLATION_POLL_S = 0.01
"""How often a rank reads its messages while it waits for a collator."""
_WAITING_POLL_S = 0.5  # A rank that waits for a step still reports its times this often.


@attrs.frozen
class SetUpRecord:
    """What a consumer notes as it starts, and reports once it is in the loop."""

    findings: Callable[[], FirstStepTaken]
    """Returns what has been imported, worked out and opened since the set-up began."""
    process_group_s: float
    """How long it took to form the process group."""


class CoordinatorChannel:
    """The `CommitChannel` of a consumer.

    A consumer has one thread for its messages, and any wait may depend on any of them. So `poll`
    reads them all, and hands those of the ledger and the collators on to the feed. A script has
    no feed, and so is ready for each step at once.
    """

    def __init__(
        self,
        context: Rank,
        spec: RankSpec,
        mailbox: Mailbox,
        feed: Feed | None,
        set_up: SetUpRecord,
    ) -> None:
        self._context = context
        self._mailbox = mailbox
        self._feed = feed
        self._set_up = set_up
        self._restored = Shards(
            spec.snapshot if context.assignment.is_script else {}, spec.shards, context.group
        )
        self._attempt = spec.assignment.attempt.number
        self._rank = spec.rank
        self._is_lone = context.group.ranks == 1
        self._coordinator = mailbox.connect(
            "the coordinator", spec.coordinator, COORDINATOR.accepts
        )
        self.meter = Meter(context, mailbox.parent.tell)
        self.snapshotter = Snapshotter(
            context.assignment,
            context.kept,
            context.heartbeat,
            self._tell_coordinator,
            context.check_shards,
            None if self._is_lone else context.group,
        )
        self._timing = self.snapshotter.timing
        self.owes_warmup_batch = context.assignment.policy.standby == "warm"
        self._profiling = Profiling(context.assignment.cuda, self.report)
        self._is_halting = spec.assignment.attempt.halts_on_entry
        self._ready_step = 0
        """The last step for which this rank has had its samples."""
        self._permitted_step = 0
        """The last step for which all ranks have had theirs."""
        self._permitted_shape: Shape | None = None
        self._snapshot_at: Position | None = None
        """Where the coordinator last said `SnapshotNow`."""
        self._agreed_on_snapshot = False
        """The last `Agreed` came with an order to take a snapshot."""
        self._can_capture = not context.assignment.is_script
        """A script's state can be captured only where this process has committed a step."""

    def enter(self, entered: Entered) -> None:
        context = self._context
        seconds = {"process group": self._set_up.process_group_s, **entered.seconds}
        self.report(attrs.evolve(entered, seconds=seconds))
        self.snapshotter.shards = context.shards
        if context.group.device.type == "cuda":
            self.snapshotter.use_gpu()
        # If the set-up added nothing to the restored snapshot, there is no need to take it again.
        if not context.group.sum(not context.kept.is_as_saved()):
            self._timing.last = context.position
        self._at_boundary()

    def await_permission(self, step: int) -> Shape | None:
        """Waits until every rank has its samples for the step, and returns the step's shape."""
        self._context.heartbeat.phase = Phase.WAITING
        # A script cannot be made to leave its loop, so it halts once it has had all its steps.
        self._is_halting |= step > self._context.assignment.schedule.end_step
        if not self._is_lone or self._is_halting:
            self.obey_orders()
        self._say_if_ready(step)
        if self._permitted_step < step:
            self._wait_for_go(step)
        self._profiling.before(step)
        self.meter.begin_step()
        return self._permitted_shape

    def commit(self, request: CommitRequest) -> None:
        context, step, shape = self._context, request.step, request.shape
        self._can_capture = True
        if self._feed:
            self._release_samples(self._feed, request)
        is_last = request.stop or request.left or step >= context.assignment.schedule.end_step
        self._profiling.after(step, is_last)
        arrivals = () if request.is_evaluation else self.meter.end_step(step)
        if not request.is_evaluation and self.meter.steps == 1:
            self._report_first_step()
        can_snapshot = not self._is_lone and self._can_snapshot(step)
        self._tell_coordinator(
            Finished(
                self._attempt,
                self._rank,
                step,
                request.is_evaluation,
                request.logged,
                stop=request.stop,
                left=request.left,
                shape=shape if self._is_lone else None,
                can_snapshot=can_snapshot,
                arrivals=arrivals,
            )
        )
        if self._is_lone:
            context.position = request.applied_to(context.position)
            self._timing.on_logged(context.position, request.logged)
            self.poll(0)
        else:
            self._wait_for_agreement(request)
        self._at_boundary()

    def report(self, message: object) -> None:
        self._mailbox.parent.tell(message)
        if isinstance(message, Warned):
            # The run's report should count what was warned of, even if this process dies next.
            self.meter.send()

    def idle(self, seconds: float) -> None:
        time.sleep(seconds)
        self.poll(0)
        self.obey_orders()

    def before_update(self) -> None:
        self.snapshotter.before_update()

    def poll(self, timeout_s: float | None) -> None:
        """Reads the messages that have come, waiting this long for one. None means for ever."""
        for link in self._mailbox.collect(timeout_s):
            while link.unread:
                match link.unread.popleft():
                    case Grant() as grant if self._feed:
                        self._feed.on_grant(grant)
                    case CollatorStarted() as started if self._feed:
                        self._feed.collation.on_started(started)
                    case SpareBuffer() as spare:
                        self.snapshotter.on_spare(spare)
                    case Agreed(position, _, logged, snapshot=snapshot):
                        self._context.position, self._agreed_on_snapshot = position, snapshot
                        self._timing.on_logged(position, logged)
                    case StartProfile() as order:
                        self._profiling.order = order
                    case Go(step, shape):
                        self._permitted_step, self._permitted_shape = step, shape
                    case SnapshotNow(position, again):
                        self._snapshot_at = position
                        if again:
                            self._timing.last = None
                    case Halt():
                        self._is_halting = True
                    case TakeSnapshot():
                        self._timing.asked = True
                    case SendWarmupBatch():
                        self.owes_warmup_batch = True
                    case Quit():
                        raise Leave

    def obey_orders(self) -> None:
        """Takes a snapshot or leaves the loop, if told to. Call it only at a boundary.

        Between two evaluation groups no snapshot is taken, since one preceded the evaluation.
        """
        if self._is_halting or self._timing.asked:
            self._snapshot(wait=True)
            self._timing.asked = False
        elif self._snapshot_at == self._context.position != self._timing.last:
            self._snapshot(wait=False)
        if self._is_halting:
            self._leave()

    def settled_snapshot(self) -> Shards:
        """Waits until a restart would begin at the newest snapshot, and returns that snapshot.

        It is a collective.
        """
        context, snapshotter = self._context, self.snapshotter
        while snapshotter.needs_spare and snapshotter.spare is None:
            self.poll(None)
        written = snapshotter.newest
        if not context.group.sum(bool(written)):
            return self._restored
        return Shards(as_siblings(written), context.shards or 1, context.group)

    def _release_samples(self, feed: Feed, request: CommitRequest) -> None:
        """Stops reading the slots of the step that is about to be committed."""
        feed.forget(request.step)
        feed.settle_loans(request.step)
        is_streamed = self._context.assignment.schedule.kind is SourceKind.STREAMED
        if is_streamed and request.shape and request.shape.ends_epoch:
            feed.end_epoch(request.step)

    def _work(self, step: int) -> Work | None:
        """Returns the rank's share of the step, or None if it has not been granted yet."""
        return self._feed.work(step) if self._feed else Work([])

    def _can_snapshot(self, step: int) -> bool:
        """Returns this rank's vote on an optional snapshot after the step that it has finished."""
        snapshotter = self.snapshotter
        snapshotter.settle(wait=False)
        if not snapshotter.is_writer:  # What it costs rank 0 includes the wait for the others.
            return True
        if snapshotter.spare is None:
            self.poll(0)
        return self._timing.is_affordable(step, snapshotter.spare)

    def _say_if_ready(self, step: int) -> None:
        """Says `Ready`, once, if the rank could begin the step without waiting for its samples."""
        if self._ready_step >= step:
            return
        work = self._work(step)
        if work is None or (self._feed and not self._feed.is_collated(work)):
            return
        self._ready_step = step
        if self._is_lone:
            self._permitted_step = step
            self._permitted_shape = work.shape and Shape.of([work.shape])
        else:
            # The ranks of one replica have the same samples, which must be counted only once.
            is_counted = self._rank % self._context.group.model_parallel == 0
            share = work.shape if is_counted else None
            self._tell_coordinator(Ready(self._attempt, self._rank, step, share))

    def _wait_for_go(self, step: int) -> None:
        started_s = time.perf_counter()
        # The step's samples may need the slots that a snapshot in flight will free.
        self.snapshotter.settle(wait=not self._work(step))
        while self._permitted_step < step:
            is_ready = self._ready_step >= step
            work, feed = self._work(step), self._feed
            collating = feed.first_collation(work) if feed and work and not is_ready else None
            if collating:
                futures.wait([collating], COLLATION_POLL_S)
            self.poll(0 if collating else _WAITING_POLL_S)
            self.snapshotter.settle(wait=False)  # So may another rank's samples.
            self.obey_orders()
            self._say_if_ready(step)
            now_s = time.perf_counter()
            self._context.seconds["agreeing" if is_ready else "waiting"] += now_s - started_s
            self._timing.waited_s += 0.0 if is_ready else now_s - started_s
            started_s = now_s
            self.meter.send_if_due()

    def _wait_for_agreement(self, request: CommitRequest) -> None:
        context, started_s = self._context, time.perf_counter()
        before = context.position
        context.heartbeat.phase = Phase.WAITING
        # Saying `Ready` for the next step at once saves a round trip. But the other ranks' clocks
        # may then start, and a long snapshot here would run them out. And after an epoch's last
        # step an evaluation may come first, or nothing at all.
        is_quick = self.snapshotter.spare is not None and self._timing.is_quick()
        may_be_slow = self.snapshotter.is_writer and not is_quick
        ends_epoch = request.shape and request.shape.ends_epoch
        if not (may_be_slow or ends_epoch or request.left):
            self._say_if_ready(request.step + 1)
        while context.position is before:
            if self._is_halting:  # It came in mid-evaluation, so no `Agreed` will follow.
                self._leave()
            self.poll(None)
        context.seconds["agreeing"] += time.perf_counter() - started_s

    def _at_boundary(self) -> None:
        """Asks for more samples, takes a snapshot if one is due, and leaves if it is time to."""
        context, snapshotter = self._context, self.snapshotter
        position = context.position
        if self._feed:
            self._feed.advance(position)
        snapshotter.settle(wait=False)
        snapshotter.pin_some()
        is_wanted = self._agreed_on_snapshot
        if self._is_lone:
            is_new = position != self._timing.last
            is_wanted = is_new and self._timing.is_affordable(position.step, snapshotter.spare)
        if self._timing.is_needed(position) or is_wanted:
            self._snapshot(wait=self._timing.is_awaited(position))
        elif self._timing.let_go(position.step) and self._rank == 0:
            self._tell_coordinator(
                Covered(self._attempt, position.step, position.step, is_saved=False)
            )
        self.meter.send_if_due()
        schedule, attempt = context.assignment.schedule, context.assignment.attempt
        until = attempt.until
        # A rewind's replay halts at an early stop too. The run may have been extended from there.
        is_replay_over = until is not None and (
            schedule.has_reached(position, until)
            or (position.stopping and schedule.is_final(position))
        )
        self._is_halting |= is_replay_over
        # The other ranks may not have heard yet of an order that would take a snapshot.
        may_obey = self._is_lone or self._timing.last == position or attempt.halts_on_entry
        # At the run's end the rank does not halt, since the code after the loop has yet to run.
        is_at_end = (
            position.evaluated if context.assignment.is_script else schedule.is_final(position)
        )
        if is_replay_over or (may_obey and not is_at_end):
            self.obey_orders()

    def _snapshot(self, wait: bool) -> None:
        """Takes a snapshot here, unless there is one. `wait` also waits for a GPU to copy it."""
        context, snapshotter, started_s = self._context, self.snapshotter, time.perf_counter()
        phase, context.heartbeat.phase = context.heartbeat.phase, Phase.SNAPSHOT
        snapshotter.settle(wait=True)
        if self._timing.last != context.position and self._can_capture:
            while snapshotter.needs_spare and snapshotter.spare is None:
                self.poll(None)
            snapshotter.take(context.position)
            snapshotter.settle(wait=wait)
        context.heartbeat.phase = phase
        context.seconds["snapshot"] += time.perf_counter() - started_s

    def _report_first_step(self) -> None:
        self.report(self._set_up.findings())
        self.meter.send()

    def _leave(self) -> None:
        self.meter.send()
        self.report(Halted())
        raise Leave

    def _tell_coordinator(self, message: object) -> None:
        self._coordinator.post(message)
        while not self._coordinator.channel.flush():
            self._coordinator.channel.wait(None)
