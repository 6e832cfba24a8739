"""No checkpoint that was promised, or that a request needs, is ever removed; and no other stays."""

import json

import cattrs
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tenure import Policy
from tenure.supervisor.policy.retention import Retention

POLICIES = st.builds(
    Policy,
    keep_last=st.integers(1, 3),
    keep_every=st.sampled_from([None, 2, 5]),
    keep_best=st.sampled_from([None, ("score", "max", 1), ("score", "min", 2)]),
)


class Places(RuleBasedStateMachine):
    """A run folder and its mirror. The promises are worked out here from the policies alone."""

    @initialize(policy=POLICIES)
    def begin(self, policy):
        self.policy, self.retention = policy, Retention().following(policy)
        self.disk, self.mirror, self.scores = set(), set(), {}
        self.step, self.rewind_to, self.needed = 0, None, None
        self.for_good = set()
        self.has_record = True

    def best(self, place=None):
        if not self.policy.keep_best:
            return set()
        _, way, count = self.policy.keep_best
        sign = -1 if way == "max" else 1
        among = self.scores.keys() & (place or self.scores)
        return set(sorted(among, key=lambda at: (sign * self.scores[at], at))[:count])

    def promised(self):
        every = self.policy.keep_every
        return self.for_good | self.best() | {at for at in self.scores if every and at % every == 0}

    def remove(self, place, rewind_to=None):
        last = set(sorted(place)[-self.policy.keep_last :])
        removed = set(self.retention.removable(place, rewind_to))
        assert not removed & (self.promised() | last | {rewind_to and self.needed})
        place -= removed
        return last

    @rule(steps=st.integers(1, 3), score=st.integers(0, 5))
    def save(self, steps, score):
        self.step += steps
        self.disk.add(self.step)
        self.scores[self.step] = score
        self.retention = self.retention.after_saving(self.step, {"score": score}, self.disk)
        last = self.remove(self.disk, self.rewind_to)
        self.retention = self.retention.after_pruning(self.disk)
        if self.has_record:
            assert self.disk <= self.promised() | self.best(self.disk) | last | {self.needed}
        assert self.promised() <= self.retention.logged.keys() | self.for_good
        self.scores = {at: each for at, each in self.scores.items() if at in self.retention.logged}

    @rule(policy=POLICIES, is_a_start=st.booleans())
    def change_the_policy(self, policy, is_a_start):
        if is_a_start:
            text = json.dumps(cattrs.unstructure(self.retention))
            self.retention = cattrs.structure(json.loads(text), Retention)
        every = self.policy.keep_every
        if policy.keep_every != every:
            self.for_good |= {at for at in self.scores if every and at % every == 0}
        if policy.keep_best != self.policy.keep_best:
            self.for_good |= self.best()
        self.policy, self.retention = policy, self.retention.following(policy)

    @rule()
    def start_after_the_record_was_removed(self):
        self.for_good |= self.disk | {at for at in self.mirror if at <= max(self.disk, default=-1)}
        since = max(self.disk, default=-1) + 1
        self.retention, self.scores = Retention(since=since).following(self.policy), {}
        self.has_record = False

    @precondition(lambda self: self.step > 1)
    @rule(data=st.data())
    def somebody_copies_one_in(self, data):
        step = data.draw(st.integers(1, self.step - 1))
        if step not in self.retention.logged:
            self.disk.add(step)
            self.for_good.add(step)
            self.retention = self.retention.after_saving(max(self.disk), {}, self.disk)

    @precondition(lambda self: self.disk and self.rewind_to is None)
    @rule(data=st.data())
    def ask_for_a_rewind(self, data):
        self.rewind_to = data.draw(st.integers(min(self.disk), max(self.disk)))
        self.needed = max(at for at in self.disk if at <= self.rewind_to)

    @precondition(lambda self: self.rewind_to is not None)
    @rule()
    def go_back(self):
        assert self.needed in self.disk
        step, self.rewind_to, self.needed = self.rewind_to, None, None
        self.disk, self.mirror, self.for_good = (
            {at for at in each if at <= step} for each in (self.disk, self.mirror, self.for_good)
        )
        self.scores = {at: each for at, each in self.scores.items() if at <= step}
        self.step, self.retention = step, self.retention.back_to(step)

    @rule()
    def the_mirror_catches_up(self):
        self.mirror |= self.disk - set(self.retention.removable(self.disk | self.mirror))
        self.remove(self.mirror)

    @precondition(lambda self: self.mirror and self.disk <= self.mirror and not self.rewind_to)
    @rule()
    def another_machine_takes_over(self):
        self.disk = {max(self.mirror)}

    @invariant()
    def every_promise_is_kept_somewhere(self):
        assert self.promised() <= self.disk | self.mirror


TestPlaces = Places.TestCase


def test_one_that_a_copied_checkpoint_has_pushed_out_is_forgotten():
    retention = Retention(keep_last=3, logged={1: {}, 3: {}, 4: {}}, promised=(2,))
    assert retention.removable({1, 2, 3, 4}) == [1]
    assert list(retention.after_pruning({2, 3, 4}).logged) == [3, 4]
