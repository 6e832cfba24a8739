"""Resolves a job's configuration into the numbers that a run goes by, or refuses it.

The configuration is resolved in three stages, as more becomes known:

1. `override` puts the command line's values into the `JobSummary` of the job file, and
   `check_summary` refuses what cannot work whatever the data is.
2. Once a worker has built the datasets, `make_plan` joins the summary with their `Lengths` into a
   `Plan`. The plan gives the run's `Schedule`, the ledger's `Rules` and the ranks' `Assignment`.
3. Once a worker has loaded a first sample, `size_slots` decides how many slots the run gets.
"""

import os
from pathlib import Path
from typing import Any

import attrs

from tenure.actors.ledger.lanes import LaneRules
from tenure.actors.ledger.machine import Rules
from tenure.data.lengths import Lengths
from tenure.data.slots import memory
from tenure.job.declaration import sample_tries
from tenure.job.errors import JobError
from tenure.job.kinds import SourceKind
from tenure.job.notice import Notice
from tenure.job.schedule import FAR, TRAINING, Portion, Position, Schedule, share
from tenure.job.summary import JobSummary
from tenure.loop.protocol import Assignment, AttemptSpec

MOST_WORKERS = 1024
_AHEAD_STEPS = 4
_AHEAD_BYTES = 32 << 20  # Small samples are loaded further ahead, so that loads can be long.
_MOST_AHEAD_STEPS = 32
# Large samples flush the caches, which makes each message dear. So loads are to span two steps.
_LONG_AHEAD_STEPS, _LONG_AHEAD_BYTES = 8, 128 << 20
_RETAINED_STEPS = 64
_RETAINED_BYTES = 2 << 30
# A light step has many samples and few bytes. Such steps may come by the thousand each second, so
# they get several times the slots, and then share each message and each snapshot among more.
_LIGHT_FROM_IDS, _LIGHT_UP_TO_BYTES, _LIGHT_FACTOR = 32, 1 << 20, 4

# The keys of `Plan.facts` that decide which sample each ID has, with their names in messages.
_SAMPLE_FACTS = {
    "seed": "seed",
    "batch_size": "batch size",
    "dataset_length": "dataset length",
    "order": "sample order",
    "drop_last": "drop_last setting",
}


@attrs.frozen
class Plan:
    """The resolved configuration of a run, as one of its hosts sees it."""

    summary: JobSummary
    """The job's summary, with the command line's values in place."""
    lengths: Lengths
    schedule: Schedule
    cuda: bool
    microbatch: int | None
    """The job's microbatch size, or less once it has been halved for lack of memory."""
    nodes: int = 1
    """How many hosts the run has."""
    node: int = 0
    """Which of them this is."""

    @property
    def kind(self) -> SourceKind:
        """The kind of the training data."""
        return self.schedule.kind

    @property
    def ranks(self) -> int:
        """How many ranks all hosts have together. The summary counts one host's."""
        return self.summary.ranks * self.nodes

    @property
    def replicas(self) -> int:
        """How many shares a step has. The ranks of a model-parallel group get the same share."""
        return self.ranks // self.summary.model_parallel

    @property
    def own_ranks(self) -> range:
        """The ranks on this host."""
        return range(self.node * self.summary.ranks, (self.node + 1) * self.summary.ranks)

    @property
    def portion(self) -> Portion:
        """This host's part of every step."""
        each = self.replicas // self.nodes
        own = range(self.node * each, (self.node + 1) * each)
        return Portion.of(self.schedule.ids_per_step, self.replicas, own)

    @property
    def largest_share(self) -> int:
        """The most sample IDs that one rank has in a step."""
        return len(share(self.schedule.ids_per_step, self.replicas, 0))

    @property
    def lanes(self) -> int:
        """How many lanes the training data has. Only a stream has any."""
        return self.lengths.lanes.get(TRAINING, 0)

    @property
    def own_lanes(self) -> range:
        """The lanes that this host reads."""
        return range(self.node, self.lanes, self.nodes)

    @property
    def reserve(self) -> int:
        """How many slots training must leave free for an evaluation group.

        Where an epoch's length is unknown, the evaluation at its end cannot be foreseen, and may
        come when the workers have loaded far ahead.
        """
        return self.summary.group_size if self.schedule.epoch_length_unknown else 0

    @property
    def least_ahead(self) -> int:
        """How many training slots this host must be able to load at once.

        That is one step's, or for a stream two, since only the next step's items show whether a
        step ends its epoch.
        """
        return self.portion.count * (2 if self.kind is SourceKind.STREAMED else 1)

    @property
    def least_slots(self) -> int:
        """The fewest slots with which this host can run."""
        return max(self.least_ahead + self.reserve, self.summary.group_size)

    def local_sizing(self) -> "Sizing":
        """Returns the slots for a run in one process, which loads only what it needs next."""
        return Sizing(slots=self.least_slots, slot_bytes=0, ahead=self.least_ahead)

    def facts(self) -> dict[str, Any]:
        """Returns what a checkpoint's block records of the run, besides where it stood."""
        summary = self.summary
        samples = {
            "seed": summary.seed,
            "batch_size": self.schedule.ids_per_step,  # Under a batch sampler, it counts lists.
            "dataset_length": self.lengths.dataset,
            "order": self.lengths.order or ("shuffled" if summary.shuffle else "sequential"),
            "drop_last": summary.drop_last,
        }
        return {
            **({} if summary.is_script else samples),
            "ranks": self.ranks,
            "model_parallel": summary.model_parallel,
            "microbatch": self.microbatch,
            "asked_microbatch": summary.microbatch,
            "total_steps": self.schedule.total_steps,
            "epochs": self.schedule.epochs,
        }

    def rules(self, sizing: "Sizing", position: Position) -> Rules:
        """Returns the rules for a ledger of this host that begins at this position."""
        policy, stream = self.summary.policy, None
        if self.kind is SourceKind.STREAMED:
            stream = LaneRules(
                own=self.own_lanes,
                drop_last=self.summary.drop_last,
                cursor=position.cursor,
                outlasts_hosts=self.schedule.outlasts_hosts,
            )
        return Rules(
            ids_per_step=self.portion.count,
            slots=sizing.slots,
            ahead=sizing.ahead,
            first_step=position.step,
            set_sizes={name: size or FAR for name, size in self.lengths.sets.items()},
            tries=sample_tries(policy),
            substitute=policy.on_bad_sample == "substitute",
            reserve=self.reserve,
            lends=sizing.lends,
            stream=stream,
            set_lanes={name: n for name, n in self.lengths.lanes.items() if name != TRAINING},
        )

    def assignment(
        self, directory: Path, identity: dict[str, Any], attempt: AttemptSpec
    ) -> Assignment:
        """Returns what this host's ranks must know to run the attempt under this plan.

        `identity` is the contents of `run.json`.
        """
        return Assignment(
            attempt=attempt,
            directory=str(directory),
            run_id=identity["id"],
            rewinds=len(identity.get("rewinds", ())),
            schedule=self.schedule,
            lengths=self.lengths,
            policy=self.summary.policy,
            ranks=self.ranks,
            own_ranks=self.own_ranks,
            model_parallel=self.summary.model_parallel,
            cuda=self.cuda,
            is_script=self.summary.is_script,
            facts=self.facts(),
        )

    def warnings(self) -> list[str]:
        """Returns what the user should hear of as the run starts, although it can run."""
        warnings = [*self.summary.warnings, *self.lengths.warnings]
        if self.kind is SourceKind.STREAMED:
            warnings += self._stream_warnings()
        drawn = (self.schedule.epoch_steps or 0) * self.schedule.ids_per_step
        return warnings + [
            Notice(
                f"an epoch covers only {drawn:,} of the {length:,} start times of the group {name}"
            )
            for name, length in self.lengths.groups.items()
            if drawn < length / 2
        ]

    def _stream_warnings(self) -> list[str]:
        warnings = []
        if self.summary.policy.on_bad_sample == "substitute":
            warnings.append(
                "on_bad_sample='substitute' does nothing for a stream, which cannot be read past "
                "an error; pass over bad items inside the stream"
            )
        if self.summary.threads > 1:
            warnings.append("threads does nothing for a stream, which is read in order; add lanes")
        if self.lanes % self.nodes:
            uneven = Notice(
                f"{self.nodes} hosts cannot share {self.lanes} lanes equally, so some lanes are "
                "read faster than others; make lanes a multiple of the hosts"
            )
            warnings.append(uneven)
        return warnings

    def describe(self) -> str:
        """Returns the line that tells the user, as the run starts, what a step and an epoch are."""
        ranks = count(self.ranks, "rank")
        if self.summary.is_script:
            return f"running the script on {ranks}"
        match self.kind:
            case SourceKind.STREAMED:
                return f"{self._describe_batch()}; a stream in {count(self.lanes, 'lane')}"
            case SourceKind.BATCHED:
                lists = count(self.schedule.ids_per_step, "list")
                return f"steps of {lists} from the batch sampler, on {ranks}"
            case SourceKind.INDEXED:
                return f"{self._describe_batch()}; {self._describe_epoch()}"

    def _describe_batch(self) -> str:
        batch_size, largest = self.schedule.ids_per_step, self.largest_share
        text = f"batches of {batch_size} on {count(self.ranks, 'rank')}"
        if self.nodes > 1:
            text += f" of {self.nodes} hosts"
        if self.summary.model_parallel > 1:
            text += f", in groups of {self.summary.model_parallel}"
        if self.ranks > 1:
            smallest = batch_size // self.replicas
            sizes = largest if smallest == largest else f"{largest} or {smallest}"
            text += f" ({sizes} samples each)"
        if self.microbatch and self.microbatch < largest:
            size = f"up to {self.microbatch}" if largest % self.microbatch else self.microbatch
            text += f", in {-(-largest // self.microbatch)} microbatches of {size}"
        else:
            text += ", not split into microbatches"
        if groups := self.lengths.groups:
            text += "; stream groups " + ", ".join(f"{name} ({n:,})" for name, n in groups.items())
        return text

    def _describe_epoch(self) -> str:
        if self.lengths.epoch is None or self.schedule.epoch_steps is None:
            return f"the {'sampler' if self.lengths.is_endless else 'dataset'} is endless"
        text = f"an epoch is {count(self.schedule.epoch_steps, 'step')}"
        rest = self.lengths.epoch % self.schedule.ids_per_step
        if self.summary.drop_last:
            return f"{text} and leaves out {rest} of {self.lengths.epoch:,} samples"
        return f"{text}, and its last has {count(rest, 'sample')}" if rest else text


def count(number: int, noun: str) -> str:
    """Returns a number with its noun, as in "1 rank" and "1,024 ranks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def override(summary: JobSummary, values: dict[str, Any]) -> JobSummary:
    """Returns the summary with these fields replaced. "policy" holds a dict of `Policy`'s fields.

    A number of steps takes the place of the job's `epochs`.
    """
    if values.get("steps") is not None:
        summary = attrs.evolve(summary, epochs=None)
    values = values | {"policy": attrs.evolve(summary.policy, **values.get("policy", {}))}
    return attrs.evolve(summary, **values)


def default_workers() -> int:
    """Returns one worker for each core but one, and from 2 to 8."""
    return max(2, min(len(os.sched_getaffinity(0)) - 1, 8))


def check_summary(summary: JobSummary, gpus: int, nodes: int = 1) -> None:
    """Refuses what can be refused before any dataset is built."""
    if summary.is_script:  # It may well train on the CPU of a machine with few GPUs.
        return
    if (summary.workers or 0) > MOST_WORKERS:
        raise JobError(f"workers must be from 1 to {MOST_WORKERS}, not {summary.workers}")
    if summary.has_batch_sampler and summary.microbatch:
        raise JobError("a batch sampler decides each microbatch, so leave out --microbatch")
    if summary.ranks % summary.model_parallel:
        raise JobError(
            f"model_parallel={summary.model_parallel} needs a multiple of that many ranks on each "
            f"host, not {summary.ranks}"
        )
    replicas = summary.ranks * nodes // summary.model_parallel
    if replicas > summary.ids_per_step:
        who = f"{replicas} groups of ranks" if summary.model_parallel > 1 else f"{replicas} ranks"
        if summary.has_batch_sampler:
            raise JobError(
                f"{who} cannot share a step of microbatches={summary.microbatches}: each needs at "
                "least one"
            )
        raise JobError(
            f"{who} cannot share a batch of {summary.batch_size}: each needs at least one sample"
        )
    if gpus and summary.ranks > gpus:
        raise JobError(f"{summary.ranks} ranks need as many GPUs, but only {gpus} can be seen")
    if summary.slots is not None and nodes == 1:
        _check_largest_read(summary.slots, summary.ids_per_step, summary.group_size)


def check_slots(plan: Plan, slots: int) -> None:
    """Refuses a number of slots with which this host could not follow the plan."""
    _check_largest_read(slots, plan.portion.count, plan.summary.group_size)
    if slots < plan.least_slots:
        needs = "two batches" if plan.kind is SourceKind.STREAMED else "a step"
        if plan.reserve:
            needs += " and an evaluation group"
        raise JobError(
            f"too few slots: {slots} cannot hold {needs}, "
            f"which this data needs; give it at least {plan.least_slots}"
        )


def _check_largest_read(slots: int, ids_per_step: int, group_size: int) -> None:
    largest = max(ids_per_step, group_size)
    if slots < largest:
        what = "a batch" if ids_per_step >= group_size else "an evaluation group"
        raise JobError(f"too few slots: {slots} cannot hold {what} of {largest} samples")


def make_plan(
    summary: JobSummary, lengths: Lengths, gpus: int, nodes: int = 1, node: int = 0
) -> Plan:
    """Returns the plan of host `node` of `nodes`, or raises `JobError` if the job cannot run."""
    check_summary(summary, gpus, nodes)
    if lengths.kind is SourceKind.STREAMED and (lanes := lengths.lanes[TRAINING]) < nodes:
        raise JobError(
            f"{nodes} hosts each need a lane of the stream, which has {lanes}; set lanes"
        )
    if summary.epochs is not None and lengths.is_endless:
        raise JobError("the sampler seems to be endless, so the job needs steps, not epochs")
    if lengths.kind is SourceKind.INDEXED:
        schedule = _schedule_of_equal_epochs(summary, lengths)
    else:
        schedule = _schedule_of_unknown_epochs(summary, lengths.kind, nodes)
    plan = Plan(
        summary,
        lengths,
        schedule,
        cuda=gpus > 0,
        microbatch=summary.microbatch,
        nodes=nodes,
        node=node,
    )
    if summary.slots is not None:
        check_slots(plan, summary.slots)
    return plan


def _schedule_of_equal_epochs(summary: JobSummary, lengths: Lengths) -> Schedule:
    """Returns the schedule for indexed data, in which epochs can be turned into steps at once."""
    batch_size, epoch_steps, rest = summary.ids_per_step, None, 0
    if lengths.epoch is not None:
        epoch_steps, rest = divmod(lengths.epoch, batch_size)
        if rest and not summary.drop_last:
            epoch_steps += 1
    if epoch_steps == 0 and summary.steps != 0:
        if lengths.dataset == 0:
            raise JobError("the dataset is empty")
        what = "the sampler gives" if summary.has_sampler else "the dataset has"
        raise JobError(f"{what} {count(rest, 'sample')}, fewer than one batch of {batch_size}")
    total_steps = summary.steps
    if summary.epochs is not None:
        if epoch_steps is None:
            raise JobError(
                "a dataset with no __len__ is endless, so the job needs steps, not epochs"
            )
        total_steps = summary.epochs * epoch_steps
    every = summary.evaluate_every if summary.sets else None
    return Schedule(
        kind=SourceKind.INDEXED,
        ids_per_step=batch_size,
        total_steps=total_steps,
        epoch_steps=epoch_steps,
        drop_last=summary.drop_last or not rest,
        evaluates=bool(summary.sets),
        evaluate_every=(epoch_steps or None) if isinstance(every, str) else every,
        evaluate_initially=summary.evaluate_initially,
    )


def _schedule_of_unknown_epochs(summary: JobSummary, kind: SourceKind, nodes: int) -> Schedule:
    """Returns the schedule for a stream or a batch sampler, which counts epochs as they end."""
    every = summary.evaluate_every if summary.sets else None
    is_shared_stream = kind is SourceKind.STREAMED and nodes > 1
    return Schedule(
        kind=kind,
        ids_per_step=summary.ids_per_step,
        total_steps=summary.steps,
        epochs=summary.epochs,
        drop_last=summary.drop_last,
        outlasts_hosts=is_shared_stream and summary.drop_last and summary.edition > 1,
        evaluates=bool(summary.sets),
        evaluate_every=None if isinstance(every, str) else every,
        evaluate_at_epochs=every == "epoch",
        evaluate_initially=summary.evaluate_initially,
    )


def sample_difference(was: dict[str, Any], now: dict[str, Any]) -> str:
    """Compares two sets of `Plan.facts`, for a difference that would change the run's samples.

    Returns the first one as text, or "" if there is none. A key that either lacks is not compared.
    """
    for key, name in _SAMPLE_FACTS.items():
        if key in was and key in now and was[key] != now[key]:
            return f"the {name} was {was[key]} and is now {now[key]}"
    return ""


@attrs.frozen
class Sizing:
    """How many slots a host has, and how they are divided.

    Those that are neither loaded ahead nor in reserve retain samples that have been trained on, so
    that a restart can replay them.
    """

    slots: int
    slot_bytes: int
    ahead: int
    """How many slots are kept loaded beyond the frontier."""
    reserve: int = 0
    """How many are left free for an evaluation group. See `Plan.reserve`."""
    lends: bool = False
    """Whether a batch may be a view of its slots, which then stay taken for one step more."""

    def lending(self, plan: Plan) -> "Sizing":
        """Returns this sizing with `lends` set, if there are slots to spare for that.

        A batch for a GPU is copied anyway, and a stream's samples do not lie side by side.
        """
        spare = self.slots - self.ahead - plan.summary.group_size - 3 * plan.portion.count
        can_be_view = not plan.cuda and plan.kind is not SourceKind.STREAMED
        return attrs.evolve(self, lends=can_be_view and spare >= 0)

    def first_used(self, plan: Plan) -> int:
        """Returns how many slots any run soon uses: those ahead, a lent step and a retained one."""
        return min(self.ahead + 2 * plan.portion.count, self.slots)

    def retained_steps(self, ids_per_step: int) -> int:
        """Returns how many steps the slots can retain, and so the most between two snapshots."""
        steps = (self.slots - self.reserve - self.ahead) // ids_per_step
        return max(steps - 1 if self.lends else steps, 1)


def size_slots(plan: Plan, workers: int, slot_bytes: int) -> Sizing:
    """Decides how many slots of this size a host gets, or refuses if memory is short.

    Unless the job says otherwise, there are enough to load ahead and more for replay, within a
    quarter of the free memory. Those for replay are touched only when they are needed.
    """
    summary, per_step, least = plan.summary, plan.portion.count, plan.least_slots
    is_light = per_step >= _LIGHT_FROM_IDS and per_step * slot_bytes <= _LIGHT_UP_TO_BYTES
    stretched = per_step * _LIGHT_FACTOR if is_light else per_step
    ahead = max(
        _AHEAD_STEPS * per_step,
        min(_AHEAD_BYTES // slot_bytes, _MOST_AHEAD_STEPS * stretched),
        min(_LONG_AHEAD_BYTES // slot_bytes // per_step, _LONG_AHEAD_STEPS) * per_step,
        2 * workers * max(summary.threads, 2),  # Every worker is to have two loads in hand.
        4 * len(plan.own_lanes),
    )
    slots = summary.slots
    if slots is None:
        retained = max(min(_RETAINED_STEPS * stretched, _RETAINED_BYTES // slot_bytes), per_step)
        wanted = max(ahead + retained + plan.reserve, 2 * summary.ranks * summary.group_size)
        affordable = memory.free_bytes() // 4 // slot_bytes
        slots = max(min(wanted, affordable) // per_step * per_step, least)
    memory.require(
        slots * slot_bytes,
        f"{slots:,} slots of {memory.format_bytes(slot_bytes)}",
        "use fewer slots" if slots > least else "use a smaller batch or smaller samples",
    )
    # Half of a short ring goes to retention, but never at the cost of the next batch.
    usable = slots - plan.reserve
    ahead = min(ahead, max(usable // 2, min(usable, 2 * per_step)))
    return Sizing(slots, slot_bytes, ahead, plan.reserve)
