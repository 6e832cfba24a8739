"""A run's machine in a simulated world, which checks every command that it is given.

The world does what the driver, the nodes and the consumers would, but only when a test says so.
`moves` lists all that could happen next without a fault, so a test chooses the order.
"""

import itertools
from collections import defaultdict, deque
from functools import partial
from random import Random

import attrs

from tenure.actors.consumer.protocol import StartAgain
from tenure.actors.phases import Clock, Phase
from tenure.data.lengths import Lengths
from tenure.job.declaration import Policy
from tenure.job.errors import FailureKind, Refusal
from tenure.job.schedule import Position
from tenure.job.summary import JobSummary
from tenure.loop.protocol import Entered
from tenure.state.restoration import Restoration
from tenure.supervisor.plan import make_plan
from tenure.supervisor.policy import commands as c
from tenure.supervisor.policy import events as e
from tenure.supervisor.policy.facts import Options
from tenure.supervisor.policy.failure import Failure, HostLost, RankStack
from tenure.supervisor.policy.generation import Generation
from tenure.supervisor.policy.modes import Mode
from tenure.supervisor.policy.run import RunMachine

ENTERED = Entered("cpu", Restoration(), {})
HOST_WAIT_S = 100.0
PID = 4242
_LANDMARKS = (
    c.BeginAttempt,
    c.EndRanks,
    c.Save,
    c.Say,
    c.WarmStandbys,
    c.FallBack,
    c.GoBack,
    e.RankEntered,
    e.RankHalted,
    e.SnapshotTaken,
    e.Progressed,
)


def plan_for(ranks=2, steps=30, evaluate_every=None, **policy):
    summary = JobSummary(
        batch_size=8,
        steps=steps,
        epochs=None,
        microbatch=8,
        ranks=ranks,
        workers=None,
        slots=None,
        seed=0,
        shuffle=False,
        policy=Policy(**policy),
        has_sampler=False,
        length=None,
        sets=("test",) if evaluate_every else (),
        evaluate_every=evaluate_every or "epoch",
    )
    return make_plan(summary, Lengths(800, 800, "", {}), gpus=0)


def generation(name, number, plan):
    return Generation(id=name, number=number, plan=plan, job=None, data_job=None)


def unreaped(rank):
    cause = f"rank {rank} (PID {PID}) was killed and does not end"
    return Failure(f"consumer-{rank}", cause, kind=FailureKind.UNREAPED, rank=rank)


@attrs.frozen
class Snapshot:
    position: Position
    authors: frozenset[str]
    """The IDs of all the code that has had a hand in it."""


class RankGroup:
    """One attempt's consumers. News keeps its order only if it has the same sender."""

    def __init__(self, spec, plan, hangs=False):
        start = spec.start if spec.has_snapshot else None
        self.attempt, self.schedule, self.ranks = spec.number, plan.schedule, range(plan.ranks)
        self.position, self.snapshot, self.until = spec.start, start, spec.until
        self.is_halting = spec.halts_on_entry
        self.is_snapshot_wanted = start is None
        self.is_ended = False
        self.setting_up, self.looping = set(self.ranks), set()
        self.stuck = {self.ranks[-1]} if hangs else set()
        self.news = defaultdict(deque)

    def moves(self, slow=None):
        if self.is_ended:
            return []
        idle = self.stuck | {slow}
        moves = [partial(self._enter, rank) for rank in sorted(self.setting_up - idle)]
        able = sorted(self.looping - idle)
        is_leaving = self.is_halting or self._has_arrived or self.schedule.is_final(self.position)
        at_horizon = self.schedule.horizon(self.position) == self.position.step
        is_wanted = self.is_snapshot_wanted or is_leaving or at_horizon or self.position.evaluated
        if 0 in able and is_wanted and self.snapshot != self.position:
            moves.append(self._take_snapshot)
            able.remove(0)
        if is_leaving:
            moves += [partial(self._leave, rank) for rank in able]
        elif len(able) == len(self.ranks):
            moves.append(self._progress)
        return moves

    @property
    def _has_arrived(self):
        return self.until and self.schedule.has_reached(self.position, self.until)

    def fail(self, rank, kind):
        """Kills a rank that is still there."""
        if rank in self.setting_up | self.looping:
            phase = Phase.FORWARD if rank in self.looping else Phase.SETUP
            self.setting_up.discard(rank)
            self.looping.discard(rank)
            failure = Failure(f"consumer-{rank}", "planted", kind=kind, rank=rank, phase=phase)
            self.news[rank].append(e.Faulted(self.attempt, failure))

    def hang(self, rank):
        """Has a rank that is still there run out of time."""
        if rank in self.setting_up | self.looping:
            self.stuck.add(rank)
            clock = Clock.STEP if rank in self.looping else Clock.MEETING
            self.news[rank].append(e.Overdue(self.attempt, rank, "hung", clock))

    def start_again(self, rank, first_loop):
        """Has a script's rank leave its set-up, since it has found which loop trains."""
        if rank in self.setting_up:
            self.setting_up.remove(rank)
            request = StartAgain(first_loop=first_loop)
            self.news[rank].append(e.RankStartsAgain(self.attempt, request))

    def starve(self):
        failure = Failure("loader", "sample 3 failed 3 times", kind=FailureKind.DATA)
        self.news["ledger"].append(e.DataFailed(self.attempt, failure))

    def sight(self):
        phases = dict.fromkeys(self.setting_up, Phase.SETUP)
        stacks_of_ranks = [
            RankStack(r, False, phases.get(r, Phase.FORWARD), "") for r in self.ranks
        ]
        return e.StacksCollected(self.attempt, stacks_of_ranks)

    def _enter(self, rank):
        self.setting_up.remove(rank)
        self.looping.add(rank)
        self.news[rank].append(e.RankEntered(self.attempt, rank, ENTERED))

    def _progress(self):
        evaluates = self.schedule.evaluation_due(self.position)
        self.position = Position(self.position.step + (not evaluates), evaluated=evaluates)
        self.news["coordinator"].append(e.Progressed(self.attempt, self.position, evaluates))

    def _take_snapshot(self):
        self.snapshot, self.is_snapshot_wanted = self.position, False
        self.news["coordinator"].append(e.SnapshotTaken(self.attempt, self.position))

    def _leave(self, rank):
        self.looping.remove(rank)
        if self.schedule.is_final(self.position) and not self.until:
            self.news[rank].append(e.RankReturned(self.attempt, rank, {}))
        else:
            self.news[rank].append(e.RankHalted(self.attempt, rank))


class World:
    """Host 0, the other hosts and the disk. It checks the machine's promises as it goes."""

    def __init__(self, plan=None, hold=False):
        self.plan = plan or plan_for()
        options = Options(hold=hold, host_wait_s=HOST_WAIT_S)
        self.machine = RunMachine(generation("first", 1, self.plan), None, options)
        self.now_s = 0.0
        self.commands, self.heard = [], []
        self.pending = []
        """What has been ordered and is still to be done. A `Save` is paired with its snapshot."""
        self.requests, self.answers = {}, {}
        self.importing_alone = None
        """The request whose import may be using the GPUs."""
        self.hanging = {}
        """For a replacement's request, whether its code hangs in "import" or in "set-up"."""
        self.was_stopped = self.is_disk_full = self.has_unreapable_rank = False
        self.hosts = e.HostsChanged()
        self.attempt = self.rank_group = None
        self.standbys = None
        """The order for the standbys that exist."""
        self.ready_keys, self.crowded_attempts = set(), set()
        self.lost = set()
        """The snapshots of which some shard is on no host."""
        self.needs_earlier_samples = False
        self.imported = None
        """The snapshot that came from a `--from` file, if a test wants one."""
        self.kept = ["first"]
        """The IDs of the code that has been the run's, oldest first."""
        self.running = "first"
        self.current = self.durable = None
        self.on_disk = set()
        self._numbers = itertools.count(1)
        self._least_steps = {}

    @property
    def state(self):
        return self.machine.state

    @property
    def has_ended(self):
        return self.state in c.ENDED

    @property
    def unanswered(self):
        return sorted(self.requests.keys() - self.answers.keys())

    def ordered(self, kind):
        return [command for command in self.commands if isinstance(command, kind)]

    # What a test can have happen

    def moves(self, saves=True):
        pending = [task for task in self.pending if saves or not isinstance(task, tuple)]
        moves = [partial(self._run_task, task) for task in pending]
        if rank_group := self.rank_group:
            moves += [partial(self._hear, news) for news in rank_group.news.values() if news]
            moves += rank_group.moves()
            if rank_group.is_ended and not any(rank_group.news.values()):
                moves.append(self._finish_ending)
        return moves

    def proceed(self, seed):
        """Makes random moves, up to a random kind of news or command. The disk may lag behind."""
        random = Random(seed)
        landmark, is_disk_slow = random.choice(_LANDMARKS), random.random() < 0.6
        for _ in range(random.choice([0, 2, 6, 30, 30, 30])):
            heard, commands = len(self.heard), len(self.commands)
            if not (moves := self.moves(saves=not is_disk_slow)):
                return
            random.choice(moves)()
            if landmark in map(type, self.heard[heard:] + self.commands[commands:]):
                return

    def run(self, until=lambda: False):
        """Without time passing, until the condition holds or nothing is left to happen."""
        for _ in range(10_000):
            if until() or not (moves := self.moves()):
                return
            moves[0]()
        raise AssertionError("the run goes round in circles")

    def wait(self, seconds):
        self.now_s += seconds
        self.tell(e.Ticked())

    def ask(self, kind, *args):
        request = next(self._numbers)
        self.requests[request] = event = kind(request, *args)
        self._least_steps[request] = self.durable.position.step if self.durable else 0
        self.tell(event)
        return request

    def replace(self, hangs_in=None):
        if hangs_in:
            self.hanging[len(self.requests) + 1] = hangs_in
        return self.ask(e.ReplaceAsked, e.ReplaceRequest())

    def rewind(self, step):
        return self.ask(e.RewindAsked, e.Rewind(step))

    def stop(self):
        self.was_stopped = True
        self.tell(e.StopAsked())

    def lose_host(self):
        if not self.hosts.absent:
            lost = None if self.hosts.joining else Failure.of(HostLost(1, "it fell silent"))
            self._change_hosts(e.HostsChanged(absent=(1,), lost=lost))

    def lose_shards(self):
        """A host that is away turns out to have been the last to hold some shard."""
        if self.hosts.absent and self.attempt is None and self.current:
            self.lost.add(self.current)

    def lose_standbys(self, loss):
        if order := self.standbys:
            self.standbys = None
            self.pending = [task for task in self.pending if task != order]
            self.tell(e.StandbysLost(order.key, loss, "planted"))

    def return_host(self):
        if self.hosts.absent:
            self._change_hosts(e.HostsChanged(joining=(1,)))

    def tell(self, event):
        had_ended = self.has_ended
        if isinstance(event, e.ReplacementImported | e.ImportFailed):
            self.importing_alone = None
        commands = self.machine.handle(event, self.now_s)
        self.heard.append(event)
        self.commands += commands
        for command in commands:
            self._carry_out(command)
        self._check_snapshots()
        self._check_the_mode()
        if self.has_ended and not had_ended:
            self._check_the_end()
        return commands

    # The driver and the nodes

    def _carry_out(self, command):
        if isinstance(command, c.ImportReplacement) and command.is_alone:
            assert self.attempt is None and self.standbys is None, "the GPUs are in use"
            self.importing_alone = command.request
        match command:
            case c.BeginAttempt(spec):
                assert self.attempt is None, "two attempts run at once"
                assert not (self.hosts.absent or self.hosts.joining), "a host is missing"
                assert self._is_live(spec.generation)
                assert self.importing_alone not in self.unanswered, "an import has the GPUs"
                assert spec.start == (self.current.position if self.current else Position())
                assert spec.has_snapshot == (self.current is not None)
                assert spec.reloads_samples or not self.needs_earlier_samples
                if spec.standbys:
                    self._take_standbys(spec)
                self.attempt = spec
                self.pending.append(command)
            case c.WarmStandbys():
                assert self.standbys is None, "two sets of standbys exist at once"
                assert self._is_live(command.generation)
                self.standbys = command
                self.pending.append(command)
            case c.DismissStandbys(key) if self.standbys and self.standbys.key == key:
                self.standbys = None  # Its news may still be on the way.
            case c.RenewLimits():
                assert command.attempt == self.attempt.number
            case c.Say("halved"):
                last = self.ordered(c.RecordOutcome)[-1].attempt
                assert last not in self.crowded_attempts, "standbys have changed the bits"
            case c.EndRanks():
                assert command.attempt == self.attempt.number
                if self.rank_group is None:
                    self.pending = [x for x in self.pending if not isinstance(x, c.BeginAttempt)]
                    self.rank_group = RankGroup(self.attempt, self.plan)
                assert not self.rank_group.is_ended
                self.rank_group.is_ended = True
            case c.RecordOutcome():
                assert command.attempt == self.attempt.number and self.rank_group is None
                self.attempt = None
            case c.KeepGeneration(generation_id):
                self._keep(generation_id)
            case c.Save():
                assert self.durable, "there is nothing to save"
                self.pending.append((command, self.durable))
            case c.ImportReplacement(request) if self.hanging.get(request) == "import":
                pass
            case (
                c.ImportReplacement()
                | c.AskHalt()
                | c.AskSnapshot()
                | c.CollectStacks()
                | c.Admit()
            ):
                self.pending.append(command)
            case c.GoBack():
                assert self.attempt is None, "the run goes back while consumers run"
                assert self.machine.rewind_target == command.rewind.step, "its base may be pruned"
                assert not self.machine.step or self.durable in self.on_disk, "the present is lost"
                self.pending.append(command)
            case c.FallBack():
                assert self.attempt is None and self.current in self.lost
                self.pending.append(command)
            case c.Inform(request):
                assert request in self.unanswered
            case c.Answer(request, result):
                assert request in self.unanswered, "a request was answered twice"
                self.answers[request] = result
                self._check_answer(self.requests[request], result)

    def _run_task(self, task):
        self.pending.remove(task)
        rank_group = (
            self.rank_group
            if self.rank_group and self.rank_group.attempt == getattr(task, "attempt", 0)
            else None
        )
        match task:
            case c.BeginAttempt(spec) if self.current in self.lost:
                self.tell(e.SnapshotLost(spec.number, "hosts 1 and 2 were both lost"))
            case c.BeginAttempt(spec):
                self.running, self.needs_earlier_samples = spec.generation, False
                hangs = any(_id_of(request) == spec.generation for request in self.hanging)
                self.rank_group = RankGroup(spec, self.plan, hangs)
            case c.WarmStandbys(key):
                self.ready_keys.add(key)
                self.tell(e.StandbysReady(key))
            case c.FallBack():
                base = self._load_checkpoint(self.on_disk)
                self.tell(e.FellBack(base and base.position, "checkpoint.pt"))
            case c.AskHalt() if rank_group:
                rank_group.is_halting = True
            case c.AskSnapshot() if rank_group:
                rank_group.is_snapshot_wanted = True
            case c.CollectStacks(attempt):
                self.tell(rank_group.sight() if rank_group else e.StacksCollected(attempt, []))
            case c.ImportReplacement(request, number):
                self.tell(
                    e.ReplacementImported(request, generation(_id_of(request), number, self.plan))
                )
            case c.GoBack() if self.is_disk_full:
                self.tell(e.RewindRefused(Refusal("history.json could not be written")))
            case c.GoBack():
                self._go_back(task)
            case c.Admit() if self.hosts.joining:
                self._change_hosts(e.HostsChanged())
            case (c.Save(number), snapshot) if snapshot in self.lost - self.on_disk:
                self.tell(e.SaveFailed(number, "shards are lost", has_lost_shards=True))
            case (c.Save(number, _, None), _) if self.is_disk_full:
                self.tell(e.SaveFailed(number, "no space left"))
            case (c.Save(number, _, to), snapshot):
                self.on_disk.add(snapshot)
                step = snapshot.position.step
                self.tell(e.Saved(number, to or f"step-{step}.pt", step))

    def _go_back(self, order):
        step = order.rewind.step
        # The hosts wait for the checkpoints that are being written before they set any aside.
        for save in [task for task in self.pending if isinstance(task, tuple)]:
            self._run_task(save)
        self.on_disk = {each for each in self.on_disk if each.position.step <= step}
        base = self._load_checkpoint(self.on_disk)
        segment = e.Segment(generation(self.kept[-1], 1, self.plan), Position(step, evaluated=True))
        is_imported = base is not None and base == self.imported and base.position.step == step
        segments = () if is_imported else (segment,)
        self.tell(
            e.WentBack(base and base.position, segments, order.skips, is_imported=is_imported)
        )

    def _load_checkpoint(self, candidates):
        base = max(candidates, key=lambda each: each.position.order, default=None)
        self.current = self.durable = base
        self.lost.discard(base)
        self.needs_earlier_samples = True
        self._least_steps = dict.fromkeys(self._least_steps, 0)
        return base

    def _hear(self, news):
        event = news.popleft()
        if (
            isinstance(event, e.Faulted)
            and event.failure.kind is FailureKind.MEMORY
            and self.standbys
        ):
            self.crowded_attempts.add(event.attempt)
        if isinstance(event, e.SnapshotTaken):
            authors = self.current.authors if self.current else frozenset()
            self.current = Snapshot(event.position, authors | {self.running})
            self.lost.discard(self.current)
            if self.running == self.kept[-1]:
                self.durable = self.current
        self.tell(event)

    def _finish_ending(self):
        attempt, self.rank_group = self.rank_group.attempt, None
        if self.has_unreapable_rank:
            self.tell(e.Lingered(attempt))
            self.tell(e.Faulted(attempt, unreaped(0)))
        self.tell(e.RanksEnded(attempt))

    def _keep(self, generation_id):
        if generation_id != self.kept[-1]:
            assert generation_id == self.running and generation_id not in self.kept
            self.kept.append(generation_id)
            self.durable = self.current
        elif generation_id != self.running:
            assert self.attempt is None, "code was rolled back while it ran"
            self.current, self.running = self.durable, generation_id

    def _take_standbys(self, spec):
        order, self.standbys = self.standbys, None
        assert order and order.key == spec.standbys, "the standbys have gone"
        assert order.key in self.ready_keys, "the standbys are still warming up"
        assert (order.generation, order.microbatch) == (spec.generation, spec.microbatch)

    def _is_live(self, generation_id):
        """Whether this code is the run's, or may yet be."""
        return generation_id in (self.kept[-1], *map(_id_of, self.unanswered))

    def _change_hosts(self, event):
        self.hosts = event
        self.tell(event)

    # The promises

    def _check_snapshots(self):
        assert self.machine.snapshot == (self.current and self.current.position)
        assert self.machine.durable == (self.durable and self.durable.position)
        if self.durable:
            assert self.durable.authors <= set(self.kept), "rolled-back code has left a trace"

    def _check_the_mode(self):
        mode = self.machine.mode
        has_consumers = mode in (Mode.TRAINING, Mode.ON_TRIAL, Mode.REPLAYING)
        assert has_consumers == (self.attempt is not None)
        if has_consumers:
            assert (mode is Mode.ON_TRIAL) == (self.attempt.generation not in self.kept)
            assert (mode is Mode.REPLAYING) == (self.attempt.until is not None)
        if self.standbys:
            assert mode in (Mode.TRAINING, Mode.ON_TRIAL, Mode.BETWEEN_ATTEMPTS), mode
            assert self._is_live(self.standbys.generation), "dropped code still has standbys"

    def _check_answer(self, asked, result):
        is_refused = isinstance(result, Refusal)
        match asked:
            case e.ReplaceAsked(request):
                assert (_id_of(request) in self.kept) != is_refused
                if is_refused and "was stopped" in result.reason:
                    assert self.was_stopped, "the reason for a refusal is untrue"
            case e.CheckpointAsked(request) if not is_refused:
                assert result["step"] >= self._least_steps[request]
                assert result["step"] in {snapshot.position.step for snapshot in self.on_disk}
            case e.RewindAsked(_, rewind) if not is_refused:
                assert (self.durable.position.step if self.durable else 0) == rewind.step
            case e.PauseAsked() if not is_refused:
                assert self.attempt is None, "consumers still run"

    def _check_the_end(self):
        assert self.attempt is None and not self.unanswered
        view = self.machine.view()
        if self.state is c.RunState.COMPLETED:
            assert self.plan.schedule.is_final(self.durable.position)
        if view.unsaved:
            assert "could not be saved" in view.summary
        elif self.durable and self.durable.position.step:
            assert self.durable in self.on_disk, "an acknowledged snapshot was lost"


def _id_of(request):
    return f"request-{request}"
