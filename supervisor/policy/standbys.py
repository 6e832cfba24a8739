"""Decides when a run has warm standbys, how far they go, and what follows from losing them.

A standby is a consumer that has been started ahead of need. The standbys of all hosts form one
process group, so they begin, take over and go together, as one *set* with one key.

By default a standby runs none of the user's code. But once a job has trained for a while, it gets
warm ones that are *confined*: they give up before they could act outside their processes, and need
twice their memory to be free. Nobody has asked for those, so their loss draws no warning. A script
gets none, since its set-up is promised to run only once unless there is a fault.

Invariants:
- At most one set exists. A new one is ordered only after the last was dismissed or taken.
- An attempt takes a set only if it is ready, and has that attempt's generation and microbatch.
- Whatever happens to standbys costs only speed. An attempt that finds none starts from forks.
"""

import itertools
import math

import attrs

from tenure.actors.consumer.protocol import StandbyDepth
from tenure.supervisor.limits import LIMITS
from tenure.supervisor.policy.commands import DismissStandbys, Note, Outbox, WarmStandbys, Warn
from tenure.supervisor.policy.events import StandbyEvent, StandbyLoss, StandbysLost, StandbysReady
from tenure.supervisor.policy.generation import Generation

MOST_DEATHS = 3
"""After this many sets have died, no more are started until the next attempt."""

_CONSEQUENCE_OF_RAISING = {
    StandbyDepth.REHEARSAL: "the next will not rehearse",
    StandbyDepth.SET_UP: "restarts will run the set-up themselves",
    StandbyDepth.GROUP: "restarts will use new processes",
}


@attrs.define
class _StandbySet:
    """The standbys that have been ordered on all hosts."""

    order: WarmStandbys
    ordered_s: float
    ready_hosts: int = 0
    is_ready: bool = False


class StandbyPolicy:
    """Keeps a set of standbys for the generation that the next attempt will most likely run."""

    def __init__(self, out: Outbox) -> None:
        self.wanted: Generation | None = None
        """The generation that standbys are kept for. It stays set after we have given up."""
        self.is_first_warming = False
        """Whether the first set for `wanted` is neither ready nor lost yet."""
        self.first_loop = ""
        """Where a script first trains, which its standbys cannot find out for themselves."""
        self.rehearsed_key: str | None = None
        """The key of the last set that has rehearsed a step."""
        self._out = out
        self._keys = itertools.count(1)
        self._set: _StandbySet | None = None
        self._wanted_depth = 0
        self._warm_from_s = math.inf
        """The time from which the default standbys are warm."""
        self._deaths = 0
        self._deepest: dict[str, int] = {}
        """The greatest depth that is worth trying, for each generation whose code has raised."""
        self._crowded_microbatches: set[int | None] = set()
        """The microbatch sizes at which the training has run out of memory beside standbys."""
        self._has_exclusive_gpu = False

    def keep_for(self, generation: Generation, *, is_awaited: bool = False) -> None:
        """Starts standbys for this generation, if its policy wants any and none were started."""
        now_s = self._out.now_s
        self._warm_from_s = min(self._warm_from_s, now_s + LIMITS.warm_after_s)
        # A replacement is not made to wait for a warm-up that nobody has asked for.
        depth = _depth_for(generation, may_be_warm=now_s >= self._warm_from_s and not is_awaited)
        if self.wanted and _runs_alike(self.wanted, generation) and depth <= self._wanted_depth:
            return
        self.dismiss()
        self.wanted, self._wanted_depth, self._deaths = generation, depth, 0
        depth = min(depth, self._deepest.get(generation.id, depth))
        self._start(generation, depth, is_awaited=is_awaited)
        self.is_first_warming = self._set is not None

    def dismiss(self) -> None:
        """Ends the standbys, and starts no others until `keep_for` is called again."""
        self._end_set()
        self.wanted = None

    def take(self, generation: Generation) -> str:
        """Returns the key of a ready set that can run this generation, or an empty string.

        Standbys of another generation stay. They are either a replacement's, which go on warming
        up through a restart, or the old code's, which a rollback will want.
        """
        if self.wanted is None or self.wanted.id != generation.id:
            return ""
        key = ""
        if self._set and self._set.is_ready and _runs_alike(self.wanted, generation):
            key, self._set = self._set.order.key, None
        self.dismiss()
        return key

    def yield_memory(self) -> bool:
        """Ends the standbys because the training ran out of memory. Returns whether any existed."""
        if self._set is None:
            return False
        order = self._set.order
        self._crowded_microbatches.add(order.microbatch)
        self._end_set()
        self._tell_of_memory(order, "the training needs the memory")
        return True

    def on_host_lost(self) -> None:
        """Ends the other hosts' standbys, whose process group has lost members."""
        self._end_set()

    def handle(self, event: StandbyEvent) -> None:
        if not (self._set and self.wanted and self._set.order.key == event.key):
            return  # This is late news of a set that was dismissed or taken.
        if isinstance(event, StandbysReady):
            self._on_ready(self._set, self.wanted, event)
        else:
            self._on_lost(self._set.order, self.wanted, event)

    def _on_ready(self, standbys: _StandbySet, wanted: Generation, event: StandbysReady) -> None:
        standbys.ready_hosts += 1
        # Once one rank has had to stop early, its peers may wait for it in a collective and never
        # report. They are as far as they will get, so the whole set counts as ready.
        is_ready = bool(event.where) or standbys.ready_hosts == wanted.plan.nodes
        if standbys.is_ready or not is_ready:
            return
        standbys.is_ready, self.is_first_warming = True, False
        if standbys.order.depth is StandbyDepth.REHEARSAL and not event.where:
            self.rehearsed_key = event.key
        if standbys.order.depth > StandbyDepth.GROUP:
            seconds = self._out.now_s - standbys.ordered_s
            outcome = f"waits {event.where}" if event.where else "has rehearsed"
            fields = {"rehearsed": not event.where, "seconds": round(seconds, 3)}
            self._out.append(Note("standby", f"a standby {outcome}, after {seconds:.1f} s", fields))

    def _on_lost(self, order: WarmStandbys, wanted: Generation, event: StandbysLost) -> None:
        depth = order.depth
        self._end_set()
        match event.loss:
            case StandbyLoss.OUTDATED:
                self._start(wanted, depth)
            case StandbyLoss.RAISED | StandbyLoss.NO_MEMORY if order.is_confined:
                next_depth = depth - 1 if event.loss is StandbyLoss.RAISED else StandbyDepth.GROUP
                outcome = _CONSEQUENCE_OF_RAISING[StandbyDepth(next_depth + 1)]
                message = f"the default standby has given up ({event.cause}), so {outcome}"
                self._out.append(Note("standby_lost", message, {"cause": event.cause}))
                self._deepest[wanted.id] = next_depth
                self._start(wanted, next_depth)
            case StandbyLoss.DIED:
                message = f"a standby was lost ({event.cause}), which costs only speed"
                self._out.say("standby_lost", message, "yellow", cause=event.cause)
                self._deaths += 1
                if self._deaths < MOST_DEATHS:
                    self._start(wanted, depth)
            case StandbyLoss.RAISED:
                message = f"a standby failed ({event.cause}), so {_CONSEQUENCE_OF_RAISING[depth]}"
                self._out.append(Warn(message, {"detail": event.detail}))
                self._deepest[wanted.id] = depth - 1
                self._start(wanted, depth - 1)
            case StandbyLoss.NO_MEMORY:
                # The set-up and the warm-up both need a copy of the model. A bare CUDA context
                # is the only cheaper thing that is left to try.
                self._tell_of_memory(order, event.cause)
                self._start(wanted, min(depth - 1, StandbyDepth.GROUP))
            case StandbyLoss.EXCLUSIVE_GPU:
                self._has_exclusive_gpu = True
                if depth > StandbyDepth.GROUP and not order.is_confined:
                    self._out.append(Warn(f"there can be no warm standby, since {event.cause}"))

    def _start(self, generation: Generation, depth: int, *, is_awaited: bool = False) -> None:
        """Orders a set of this depth, unless it would save nothing or crowd the training out."""
        plan = generation.plan
        # Without a GPU there is no context to make, and a plain fork forms its group as quickly.
        shallowest = (
            StandbyDepth.GROUP if plan.cuda and not plan.summary.is_script else StandbyDepth.SET_UP
        )
        is_crowded = self._has_exclusive_gpu or plan.microbatch in self._crowded_microbatches
        if depth < shallowest or is_crowded:
            return
        order = WarmStandbys(
            str(next(self._keys)),
            generation.id,
            plan.microbatch,
            StandbyDepth(depth),
            self.first_loop,
            is_awaited,
            is_confined=depth > StandbyDepth.GROUP and plan.summary.policy.standby is None,
        )
        self._set = _StandbySet(order, self._out.now_s)
        self._out.append(order)

    def _end_set(self) -> None:
        if self._set:
            self._out.append(DismissStandbys(self._set.order.key))
        self._set, self.is_first_warming = None, False

    def _tell_of_memory(self, order: WarmStandbys, cause: str) -> None:
        """Warns only of standbys that the user has asked for. A job may rightly fill its GPU."""
        is_warm = order.depth > StandbyDepth.GROUP
        kind = "warm standby" if is_warm else "standby with a CUDA context"
        message = f"there is no memory for a {kind}, so a restart takes longer: {cause}"
        if is_warm and not order.is_confined:
            self._out.append(Warn(message))
        else:
            self._out.append(Note("standby_lost", message, {"cause": cause}))


def _depth_for(generation: Generation, *, may_be_warm: bool) -> int:
    """Returns how far the job's policy wants standbys to go, or 0 if plain forks will do."""
    summary = generation.plan.summary
    standby = summary.policy.standby
    if standby == "warm" or (standby is None and may_be_warm and not summary.is_script):
        return StandbyDepth.REHEARSAL
    return StandbyDepth.GROUP if standby is None and generation.plan.cuda else 0


def _runs_alike(one: Generation, other: Generation) -> bool:
    return (one.id, one.plan.microbatch) == (other.id, other.plan.microbatch)
