"""Requests, faults, lost hosts and late news, in any order."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from run_model import World, plan_for

from tenure.actors.errors import Kind, Refusal
from tenure.supervisor.policy import commands as c
from tenure.supervisor.policy import events as e

# After each disturbance the world makes a few moves, each byte choosing among those that it has.
PICKS = st.binary(max_size=24)
RANKS = st.integers(0, 1)
KINDS = [Kind.ERROR, Kind.MEMORY, Kind.DEATH, Kind.CONNECTION, Kind.REQUESTED, Kind.CLEAN_EXIT]


class Run(RuleBasedStateMachine):
    """The world checks each command as it comes. The run must end once the faults stop."""

    world = None

    @initialize(
        ranks=st.integers(1, 2),
        steps=st.sampled_from([12, 4]),
        evaluate_every=st.sampled_from([None, 1, 3]),
        hold=st.booleans(),
        first_step=st.integers(0, 2),
    )
    def start(self, ranks, steps, evaluate_every, hold, first_step):
        plan = plan_for(ranks, steps, evaluate_every, retries=2, checkpoint_every=2)
        self.world = world = World(plan, hold)
        world.wait(0)
        world.run(until=lambda: world.machine.step >= first_step)

    @rule(picks=PICKS, seconds=st.sampled_from([0.1, 2, 6, 70, 700]), ticks=st.booleans())
    def wait(self, seconds, ticks, picks):
        self.world.now_s += seconds
        if ticks:
            self.world.tell(e.Ticked())
        self.world.proceed(picks)

    @rule(picks=PICKS, kind=st.sampled_from([e.PauseAsked, e.ResumeAsked]))
    def pause_or_resume(self, kind, picks):
        self.world.ask(kind)
        self.world.proceed(picks)

    @rule(picks=PICKS, to=st.sampled_from([None, "elsewhere.pt"]))
    def checkpoint(self, to, picks):
        self.world.ask(e.CheckpointAsked, to)
        self.world.proceed(picks)

    @rule(picks=PICKS, hangs_in=st.sampled_from([None, None, "import", "set-up"]))
    def replace(self, hangs_in, picks):
        self.world.replace(hangs_in)
        self.world.proceed(picks)

    @rule(picks=PICKS, which=st.integers(0, 2), was_waiting=st.booleans())
    def leave(self, which, was_waiting, picks):
        if waiting := self.world.unanswered:
            self.world.tell(e.ClientLeft(waiting[which % len(waiting)], was_waiting))
        self.world.proceed(picks)

    @rule(picks=PICKS, rank=RANKS, kind=st.sampled_from([*KINDS, Kind.HANG, Kind.DATA]))
    def fail(self, rank, kind, picks):
        if (crew := self.world.crew) and not crew.is_dissolved:
            if kind is Kind.HANG:
                crew.hang(rank)
            elif kind is Kind.DATA:
                crew.starve()
            else:
                crew.fail(rank, kind)
        self.world.proceed(picks)

    @rule(picks=PICKS, elsewhere=st.booleans())
    def fail_an_errand(self, elsewhere, picks):
        world = self.world
        match world.errands:
            case [*_, c.Import(request)]:
                world.errands.pop()
                world.tell(e.StagingFailed(request, Refusal("SyntaxError")))
            case [*_, (c.Save(number, _, to, awaited), _)]:
                world.errands.pop()
                world.tell(e.SaveFailed(number, "I/O error", elsewhere and awaited and not to))
        world.proceed(picks)

    @rule(picks=PICKS)
    def lose_or_regain_a_host(self, picks):
        world = self.world
        (world.return_host if world.hosts.absent else world.lose_host)()
        world.proceed(picks)

    @rule(picks=PICKS)
    def fill_or_clear_the_disk(self, picks):
        self.world.is_disk_full ^= True
        self.world.proceed(picks)

    @rule(picks=PICKS)
    def take_a_snapshot(self, picks):
        if self.world.crew:
            self.world.crew.is_snapshot_wanted = True
        self.world.proceed(picks)

    @rule(picks=PICKS, how=st.sampled_from([None, None, "stop", "unreaped"]))
    def bring_the_end(self, how, picks):
        if how == "stop":
            self.world.stop()
        self.world.has_unreapable_rank = how == "unreaped"
        self.world.proceed(picks)

    @rule(which=st.integers(0, 255))
    def hear_from_a_term_that_is_over(self, which):
        world = self.world
        world.wait(0)
        now = world.term and world.term.term
        if old := [x for x in world.heard if isinstance(x, e.TermEvent) and x.term != now]:
            before = world.machine.view(), world.machine.step
            assert world.tell(old[which % len(old)]) == []
            assert (world.machine.view(), world.machine.step) == before

    def teardown(self):
        if not (world := self.world):
            return
        world.is_disk_full = world.has_unreapable_rank = False
        world.return_host()
        for request in world.hanging:
            world.tell(e.ClientLeft(request, was_waiting=True))
        self._settle()
        if not world.has_ended:
            assert world.state in (c.State.PAUSED, c.State.HELD), "the run stands still"
            world.ask(e.ResumeAsked)
            self._settle()
        assert world.has_ended

    def _settle(self):
        for _ in range(5):
            self.world.run()
            self.world.wait(10)
        assert not self.world.moves() and not self.world.unanswered


TestARunKeepsItsPromisesAndEnds = Run.TestCase
TestARunKeepsItsPromisesAndEnds.settings = settings(max_examples=settings().max_examples * 2 // 3)
