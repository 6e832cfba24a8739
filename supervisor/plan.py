"""From a job's declaration to the numbers that a run goes by, refusing those that cannot work."""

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
from tenure.job.schedule import FAR, TRAINING, Portion, Position, Schedule, share
from tenure.job.summary import JobSummary
from tenure.loop.protocol import Assignment

MOST_WORKERS = 1024
_AHEAD_BATCHES = 4
_AHEAD_BYTES = 16 << 20  # Small samples are loaded further ahead, so that loads can be long.
_MOST_AHEAD_BATCHES = 32
_RETAINED_BATCHES = 64
_RETAINED_BYTES = 2 << 30


@attrs.frozen
class Plan:
    outline: JobSummary
    """With the command line's values in place."""
    lengths: Lengths
    schedule: Schedule
    cuda: bool
    microbatch: int | None
    """The outline's, or less once it has been halved."""
    nodes: int = 1
    node: int = 0

    @property
    def kind(self) -> SourceKind:
        return self.schedule.kind

    def local_sizing(self) -> "Sizing":
        return Sizing(self.least_slots, 0, self.portion.count * (2 if self.lanes else 1))

    @property
    def ranks(self) -> int:
        """On all hosts. The outline's are one host's."""
        return self.outline.ranks * self.nodes

    @property
    def replicas(self) -> int:
        """How many shares a batch has."""
        return self.ranks // self.outline.model_parallel

    @property
    def own_ranks(self) -> range:
        return range(self.node * self.outline.ranks, (self.node + 1) * self.outline.ranks)

    @property
    def portion(self) -> Portion:
        each = self.replicas // self.nodes
        own = range(self.node * each, (self.node + 1) * each)
        return Portion.of(self.outline.batch_size, self.replicas, own)

    @property
    def lanes(self) -> int:
        """Of the training stream; 0 if it is no stream."""
        return self.lengths.lanes.get(TRAINING, 0)

    @property
    def own_lanes(self) -> range:
        return range(self.node, self.lanes, self.nodes)

    @property
    def reserve(self) -> int:
        """Slots for an evaluation that comes unannounced, when training has loaded ahead."""
        return self.outline.group_size * self.schedule.epoch_length_unknown

    @property
    def least_slots(self) -> int:
        """A stream looks one batch ahead, to know whether a step ends its epoch."""
        training = self.portion.count * (2 if self.lanes else 1)
        return max(training + self.reserve, self.outline.group_size)

    @property
    def largest_share(self) -> int:
        return len(share(self.outline.batch_size, self.replicas, 0))

    def facts(self) -> dict[str, Any]:
        """What a checkpoint's block records, besides where the run stood."""
        outline = self.outline
        return {
            "seed": outline.seed,
            "batch_size": outline.batch_size,
            "dataset_length": self.lengths.dataset,
            "order": self.lengths.order or ("shuffled" if outline.shuffle else "sequential"),
            "ranks": self.ranks,
            "model_parallel": outline.model_parallel,
            "microbatch": self.microbatch,
            "asked_microbatch": outline.microbatch,
            "total_steps": self.schedule.total_steps,
            "drop_last": outline.drop_last,
            "epochs": self.schedule.epochs,
        }

    def rules(self, sizing: "Sizing", position: Position) -> Rules:
        """For a ledger that begins here."""
        outline, policy = self.outline, self.outline.policy
        outlasts_hosts = self.schedule.outlasts_hosts
        stream = LaneRules(self.own_lanes, outline.drop_last, position.cursor, outlasts_hosts)
        return Rules(
            self.portion.count,
            sizing.slots,
            sizing.ahead,
            position.step,
            {name: size or FAR for name, size in self.lengths.sets.items()},
            tries=sample_tries(policy),
            substitute=policy.on_bad_sample == "substitute",
            reserve=self.reserve,
            lends=sizing.lends,
            stream=stream if self.lanes else None,
            set_lanes={name: lanes for name, lanes in self.lengths.lanes.items() if name},
        )

    def assignment(
        self, directory: Path, run_id: str, generation: str, position: Position
    ) -> Assignment:
        return Assignment(
            directory=str(directory),
            run_id=run_id,
            generation=generation,
            schedule=self.schedule,
            lengths=self.lengths,
            policy=self.outline.policy,
            ranks=self.ranks,
            own_ranks=self.own_ranks,
            microbatch=self.microbatch,
            cuda=self.cuda,
            position=position,
            highest_step=position.step,
            retained_steps=1,
            facts=self.facts(),
            model_parallel=self.outline.model_parallel,
        )

    def warnings(self) -> list[str]:
        drawn = (self.schedule.epoch_steps or 0) * self.outline.batch_size
        warnings = [*self.outline.warnings, *self.lengths.warnings]
        if self.lanes and self.outline.policy.on_bad_sample == "substitute":
            warnings.append(
                "on_bad_sample='substitute' does nothing for a stream, which cannot be read past "
                "an error; pass over bad items inside the stream"
            )
        if self.lanes and self.outline.threads > 1:
            warnings.append("threads does nothing for a stream, which is read in order; add lanes")
        if self.lanes % self.nodes:
            warnings.append(
                f"{self.nodes} hosts cannot share {self.lanes} lanes equally, so some lanes are "
                "read faster than others; make lanes a multiple of the hosts"
            )
        return warnings + [
            f"an epoch covers only {drawn:,} of the {length:,} start times of the group {name}"
            for name, length in self.lengths.groups.items()
            if drawn < length / 2
        ]

    def describe(self) -> str:
        outline, largest = self.outline, self.largest_share
        if outline.script_batches and not self.lanes:
            places = f"{outline.script_batches} of the script's batches"
            return f"each step takes {places}, on {count(self.ranks, 'rank')}"
        if outline.has_batch_sampler:
            places, ranks = count(outline.batch_size, "list"), count(self.ranks, "rank")
            return f"steps of {places} from the batch sampler, on {ranks}"
        smallest = outline.batch_size // self.replicas
        text = f"batches of {outline.batch_size} on {count(self.ranks, 'rank')}"
        text += f" of {self.nodes} hosts" * (self.nodes > 1)
        text += f", in groups of {outline.model_parallel}" * (outline.model_parallel > 1)
        if self.ranks > 1:
            text += f" ({largest}{f' or {smallest}' * (smallest != largest)} samples each)"
        if self.microbatch and self.microbatch < largest:
            text += f", in {-(-largest // self.microbatch)} microbatches of "
            text += f"{'up to ' * bool(largest % self.microbatch)}{self.microbatch}"
        else:
            text += ", not split into microbatches"
        if groups := self.lengths.groups:
            text += "; stream groups " + ", ".join(f"{name} ({n:,})" for name, n in groups.items())
        if self.lanes:
            return f"{text}; a stream in {count(self.lanes, 'lane')}"
        if self.lengths.epoch is None or self.schedule.epoch_steps is None:
            return f"{text}; the {'sampler' if self.lengths.is_endless else 'dataset'} is endless"
        text += f"; an epoch is {count(self.schedule.epoch_steps, 'step')}"
        rest = self.lengths.epoch % outline.batch_size
        if outline.drop_last:
            return f"{text} and leaves out {rest} of {self.lengths.epoch:,} samples"
        return f"{text}, and its last has {count(rest, 'sample')}" if rest else text


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def override(outline: JobSummary, values: dict[str, Any]) -> JobSummary:
    if values.get("steps") is not None:
        outline = attrs.evolve(outline, epochs=None)
    values = values | {"policy": attrs.evolve(outline.policy, **values.get("policy", {}))}
    return attrs.evolve(outline, **values)


def default_workers() -> int:
    return max(2, min(len(os.sched_getaffinity(0)) - 1, 8))


def check_outline(outline: JobSummary, gpus: int, nodes: int = 1) -> None:
    """What can be refused before any dataset is built."""
    if (outline.workers or 0) > MOST_WORKERS:
        raise JobError(f"workers must be from 1 to {MOST_WORKERS}, not {outline.workers}")
    if outline.script_batches % (outline.ranks * nodes):
        raise JobError(
            f"a step is {outline.script_batches} of the script's batches, as at the first start, "
            f"and {outline.ranks * nodes} ranks cannot share those equally; --fresh starts anew"
        )
    if outline.has_batch_sampler and outline.microbatch:
        raise JobError("a batch sampler decides each microbatch, so leave out --microbatch")
    if outline.ranks % outline.model_parallel:
        raise JobError(
            f"model_parallel={outline.model_parallel} needs a multiple of that many ranks on each "
            f"host, not {outline.ranks}"
        )
    replicas = outline.ranks * nodes // outline.model_parallel
    sharers = f"{replicas} {'groups of ' * (outline.model_parallel > 1)}ranks"
    if outline.has_batch_sampler and replicas > outline.batch_size:
        raise JobError(
            f"{sharers} cannot share a step of microbatches={outline.batch_size}: each needs at "
            "least one"
        )
    if replicas > outline.batch_size:
        raise JobError(
            f"{sharers} cannot share a batch of {outline.batch_size}: each needs at least one "
            "sample"
        )
    if gpus and outline.ranks > gpus:
        raise JobError(f"{outline.ranks} ranks need as many GPUs, but only {gpus} can be seen")
    if outline.slots is not None and nodes == 1:
        _check_slots(outline, outline.slots)


def check_slots(plan: Plan, slots: int) -> None:
    _check_slots(attrs.evolve(plan.outline, batch_size=plan.portion.count), slots)
    if slots < plan.least_slots:
        needs = "two batches" if plan.lanes else "a step"
        needs += " and an evaluation group" * bool(plan.reserve)
        raise JobError(
            f"too few slots: {slots} cannot hold {needs}, "
            f"which this data needs; give it at least {plan.least_slots}"
        )


def _check_slots(outline: JobSummary, slots: int) -> None:
    if slots < max(outline.batch_size, outline.group_size):
        what = "a batch" if outline.batch_size >= outline.group_size else "an evaluation group"
        raise JobError(
            f"too few slots: {slots} cannot hold {what} of "
            f"{max(outline.batch_size, outline.group_size)} samples"
        )


def make_plan(
    outline: JobSummary, lengths: Lengths, gpus: int, nodes: int = 1, node: int = 0
) -> Plan:
    check_outline(outline, gpus, nodes)
    lanes = lengths.lanes.get(TRAINING)
    if lanes and lanes < nodes:
        raise JobError(
            f"{nodes} hosts each need a lane of the stream, which has {lanes}; set lanes"
        )
    is_open, epoch_steps = bool(lanes) or outline.has_batch_sampler, None
    if lengths.epoch is not None:
        epoch_steps = (
            lengths.epoch + (outline.batch_size - 1) * (not outline.drop_last)
        ) // outline.batch_size
    if epoch_steps == 0 and outline.steps != 0:
        if lengths.dataset == 0:
            raise JobError("the dataset is empty")
        what = "the sampler gives" if outline.has_sampler else "the dataset has"
        raise JobError(
            f"{what} {count(lengths.epoch or 0, 'sample')}, fewer than one batch of "
            f"{outline.batch_size}"
        )
    if outline.epochs is not None and lengths.is_endless:
        raise JobError("the sampler seems to be endless, so the job needs steps, not epochs")
    if outline.epochs is not None and epoch_steps is None and not is_open:
        raise JobError("a dataset with no __len__ is endless, so the job needs steps, not epochs")
    every = outline.evaluate_every if outline.sets else None
    schedule = Schedule(
        ids_per_step=outline.ids_per_step,
        total_steps=outline.steps
        if epoch_steps is None or not outline.epochs
        else outline.epochs * epoch_steps,
        epoch_steps=epoch_steps,
        evaluates=bool(outline.sets),
        evaluate_every=(epoch_steps or None) if isinstance(every, str) else every,
        evaluate_initially=outline.evaluate_initially,
        drop_last=outline.drop_last or not (is_open or (lengths.epoch or 0) % outline.batch_size),
        outlasts_hosts=bool(lanes) and outline.drop_last and nodes > 1 and outline.edition > 1,
        kind=lengths.kind,
        epochs=outline.epochs if is_open else None,
        evaluate_at_epochs=is_open and every == "epoch",
    )
    plan = Plan(outline, lengths, schedule, gpus > 0, outline.microbatch, nodes, node)
    if outline.slots is not None:
        check_slots(plan, outline.slots)
    return plan


def sample_difference(was: dict[str, Any], now: dict[str, Any]) -> str:
    """The first of these facts that would give a sample ID another sample, if any."""
    names = {
        "seed": "seed",
        "batch_size": "batch size",
        "dataset_length": "dataset length",
        "order": "sample order",
        "drop_last": "drop_last setting",
    }
    was = {"drop_last": True} | was  # A file of format 1 has none.
    for key, name in names.items():
        if key in was and key in now and was[key] != now[key]:
            return f"the {name} was {was[key]} and is now {now[key]}"
    return ""


@attrs.frozen
class Sizing:
    slots: int
    slot_bytes: int
    ahead: int
    """How many samples are kept loaded beyond the frontier."""
    reserve: int = 0
    lends: bool = False
    """A batch may be a view of its slots, which then stay taken for one step more."""

    def lending(self, plan: Plan) -> "Sizing":
        """If there are slots to spare for that. A stream's samples do not lie side by side."""
        spare = self.slots - self.ahead - plan.outline.group_size - 3 * plan.portion.count
        return attrs.evolve(self, lends=spare >= 0 and not (plan.cuda or plan.lanes))

    def retained_steps(self, batch_size: int) -> int:
        return max((self.slots - self.reserve - self.ahead) // batch_size - self.lends, 1)


def size_slots(plan: Plan, workers: int, slot_bytes: int) -> Sizing:
    """Enough slots to load ahead, and more for replay. Those are touched only when needed."""
    outline, batch, least = plan.outline, plan.portion.count, plan.least_slots
    wanted = min(_AHEAD_BYTES // slot_bytes, _MOST_AHEAD_BATCHES * batch)
    in_hand = 2 * workers * max(outline.threads, 2)
    ahead = max(_AHEAD_BATCHES * batch, wanted, in_hand, 4 * len(plan.own_lanes))
    slots = outline.slots
    if slots is None:
        retained = max(min(_RETAINED_BATCHES * batch, _RETAINED_BYTES // slot_bytes), batch)
        slots = max(ahead + retained + plan.reserve, 2 * outline.ranks * outline.group_size)
        slots = max(min(slots, memory.free_bytes() // 4 // slot_bytes) // batch * batch, least)
    memory.require(
        slots * slot_bytes,
        f"{slots:,} slots of {memory.format_bytes(slot_bytes)}",
        "use fewer slots" if slots > least else "use a smaller batch or smaller samples",
    )
    # Half of a short ring goes to retention, but never at the cost of the next batch.
    usable = slots - plan.reserve
    ahead = min(ahead, max(usable // 2, min(usable, 2 * batch)))
    return Sizing(slots, slot_bytes, ahead, plan.reserve)
