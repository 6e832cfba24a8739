"""One attempt, with its consumers' news in any order."""

from random import Random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from run_model import RankGroup, plan_for, unreaped

from tenure.actors.consumer.protocol import Halted, Returned
from tenure.job.errors import FailureKind
from tenure.job.schedule import Position
from tenure.loop.protocol import AttemptSpec
from tenure.supervisor.policy import commands as c
from tenure.supervisor.policy import events as e
from tenure.supervisor.policy.attempt import AttemptMachine
from tenure.supervisor.policy.failure import Failure, HostLost

SEEDS = st.integers(0, 2**16)  # Of the moves that the consumers make after a disturbance.


class Attempt(RuleBasedStateMachine):
    rank_group = None

    @initialize(
        ranks=st.integers(1, 3),
        evaluate_every=st.sampled_from([None, 2]),
        halt_on_entry=st.sampled_from([False, False, True]),
        seed=SEEDS,
    )
    def start(self, ranks, evaluate_every, halt_on_entry, seed):
        plan = plan_for(ranks, 8, evaluate_every)
        spec = AttemptSpec(
            generation="first",
            microbatch=8,
            start=Position(),
            has_snapshot=True,
            halts_on_entry=halt_on_entry,
        )
        self.rank_group = RankGroup(spec, plan)
        self.out = c.Outbox()
        self.machine = AttemptMachine(spec, plan, self.out)
        self.commands, self.faults = [], []
        self.was_cut_short = False
        self._proceed(seed)

    @rule(seed=SEEDS, seconds=st.sampled_from([2, 0.6, 0.1]))
    def wait(self, seconds, seed):
        self.out.now_s += seconds
        self._tell(e.Ticked())
        self._proceed(seed)

    @rule(seed=SEEDS, at_once=st.sampled_from([False, False, True]))
    def halt(self, at_once, seed):
        self.was_cut_short |= at_once or not self.machine.entered
        (self.machine.abort if at_once else self.machine.halt)()
        self._carry_out()
        self._proceed(seed)

    @rule(
        seed=SEEDS,
        rank=st.integers(0, 2),
        kind=st.sampled_from(
            [
                FailureKind.CONNECTION,
                FailureKind.DEATH,
                FailureKind.HANG,
                FailureKind.HOST,
                FailureKind.UNREAPED,
            ]
        ),
    )
    def fail(self, rank, kind, seed):
        rank_group = self.rank_group
        if kind is FailureKind.HOST:
            self._tell(e.Faulted(1, Failure.of(HostLost(1, "it fell silent"))))
        elif kind is FailureKind.UNREAPED:
            if rank_group.is_ended:
                self._tell(e.Faulted(1, unreaped(rank)))
        elif kind is FailureKind.HANG:
            self.was_cut_short = True
            rank_group.hang(rank)
        else:
            rank_group.fail(rank, kind)
        self._proceed(seed)

    @invariant()
    def nothing_is_ordered_twice(self):
        kinds = [type(command) for command in self.commands]
        assert len(kinds) == len(set(kinds))

    def teardown(self):
        if self.rank_group is None:
            return
        for _ in range(3):
            self._proceed(0, most=100)
            self.out.now_s += 2
            self._tell(e.Ticked())
        self.nothing_is_ordered_twice()
        assert self.machine.outcome, "the attempt has not ended"

    def _proceed(self, seed, most=None):
        """One rank may be slow, as when it writes the snapshot. With `most`, none is."""
        rank_group, random = self.rank_group, Random(seed)
        slow = None if most else random.choice([None, *rank_group.ranks])
        for _ in range(most or random.choice([0, 3, 8, 16])):
            moves = [
                lambda n=news: self._tell(n.popleft()) for news in rank_group.news.values() if news
            ]
            if rank_group.is_ended and not moves and not self.machine.outcome:
                moves = [lambda: self._tell(e.RanksEnded(1))]
            if not (moves := moves + rank_group.moves(slow)):
                return
            random.choice(moves)()

    def _tell(self, event):
        if isinstance(event, e.Faulted):
            self.faults.append(event.failure.kind)
        self.machine.handle(event)
        self._carry_out(event)

    def _carry_out(self, event=None):
        for command in self.out.take():
            self.commands.append(command)
            match command:
                case c.AskHalt():
                    self.rank_group.is_halting = True
                case c.CollectStacks():
                    self.rank_group.news["look"].append(self.rank_group.sight())
                case c.EndRanks():
                    self.rank_group.is_ended = True
                case c.RecordOutcome():
                    assert isinstance(event, e.RanksEnded), "last words may still be on their way"
                    self._check(self.machine.outcome)

    def _check(self, outcome):
        rank_group, faults = self.rank_group, self.faults
        gravest = next(
            (kind for kind in (FailureKind.UNREAPED, FailureKind.HOST) if kind in faults), None
        )
        if isinstance(outcome, Returned):
            assert rank_group.schedule.is_final(rank_group.snapshot) and not rank_group.looping
            assert FailureKind.UNREAPED not in faults
        elif isinstance(outcome, Halted):
            assert set(faults) <= {FailureKind.CONNECTION}
            if not (faults or self.was_cut_short):
                assert not rank_group.setting_up, "a rank had no time to restore"
                assert rank_group.snapshot == rank_group.position, "a halt has lost steps"
        elif gravest:
            assert outcome.kind is gravest
        elif FailureKind.DEATH in faults:
            assert outcome.kind is not FailureKind.CONNECTION, "a bystander was blamed"


TestAnAttemptEndsOnceAndBlamesTheCause = Attempt.TestCase
TestAnAttemptEndsOnceAndBlamesTheCause.settings = settings(stateful_step_count=5)
