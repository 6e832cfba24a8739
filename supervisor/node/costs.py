"""Writes a cost report for each life of a consumer to `reports.jsonl`, and keeps the totals."""

import copy
import time
from collections import deque

import attrs

from tenure.actors.consumer.protocol import Failed
from tenure.job.errors import FailureKind
from tenure.supervisor.node.member import Member
from tenure.supervisor.node.rank_group import RankGroup
from tenure.supervisor.policy.commands import RecordOutcome
from tenure.supervisor.policy.failure import Failure
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.journal import Journal
from tenure.supervisor.records.report_log import ReportLog
from tenure.supervisor.reports import GpuCost, Incarnation, Report

_RECENT = 256
_NO_FAULT = (FailureKind.REQUESTED, FailureKind.CLEAN_EXIT)


class Costs:
    """Turns each ended attempt into reports, and answers `tenure report` for a live run."""

    def __init__(self, folder: RunFolder, journal: Journal) -> None:
        self._journal = journal
        self._log = ReportLog(folder, journal.warn)
        self._totals = copy.copy(self._log.totals)
        self._recent: deque[Incarnation] = deque(maxlen=_RECENT)
        self.ended = 0
        """How many incarnations have ended since the supervisor started."""

    def close(self, rank_group: RankGroup, conclusion: RecordOutcome) -> None:
        """Writes a report for each of this host's ranks in an attempt that has ended."""
        if (ending := conclusion.failure) and ending.kind not in _NO_FAULT:
            # A failure of one of our own ranks is counted with that rank's report.
            is_foreign_rank = ending.rank not in (None, *rank_group.assignment.own_ranks)
            if is_foreign_rank or ending.kind is FailureKind.HOST:
                self._totals.failures += 1
        for member in rank_group.members:
            cost = _cost(rank_group, member)
            if ending is None:
                cost.outcome = "completed" if conclusion.returned else "halted"
            else:
                _blame(cost, member, ending)
                self._journal.note(member.record.name, f"{cost.cause}\n{cost.detail or ''}")
                cost.cause, cost.detail = self._journal.masker.mask((cost.cause, cost.detail))
            if member.record.last_exit:
                cause, detail = cost.cause or cost.outcome or "", cost.detail or ""
                member.record.last_exit = attrs.evolve(
                    member.record.last_exit, cause=cause, detail=detail
                )
            self._totals.add(cost)
            self._recent.append(cost)
            self.ended += 1
            self._log.add(cost)

    def report(self, since: int, live: RankGroup | None) -> Report:
        """Returns the lives that ended after the first `since`, running ones, and the totals."""
        ended = list(self._recent)[max(len(self._recent) - (self.ended - since), 0) :]
        report = Report(incarnations=ended, totals=copy.copy(self._totals))
        if live:
            for member in live.members:
                report.incarnations.append(_cost(live, member))
                report.totals.add(report.incarnations[-1])
        return report


def _cost(rank_group: RankGroup, member: Member) -> Incarnation:
    """Returns what a consumer has spent so far, with no outcome yet."""
    child, gpu = member.child, member.metered.gpu
    steps = rank_group.position.step - rank_group.spec.start.step
    cost = Incarnation(
        actor=member.record.name,
        rank=member.rank,
        incarnation=member.record.incarnations,
        generation=rank_group.generation.number,
        pid=child.pid,
        outcome="running",
        step=rank_group.position.step,
        runtime_s=time.monotonic() - member.began_s,
        steps=steps,
        seconds=member.metered.seconds,
        evaluations=member.metered.evaluations,
        peak_host_bytes=None if child.alive else child.exited.result().peak_memory_bytes,
        gpus=[],
        recovery_s=rank_group.recovery_s,
        recovery_parts=rank_group.recovery_parts,
        samples_reused=rank_group.reused if rank_group.number > 1 and rank_group.entered else None,
        steps_replayed=max(
            min(rank_group.spec.highest_step - rank_group.spec.start.step, steps), 0
        ),
        losses_compared=member.metered.losses_compared,
        losses_differing=member.metered.losses_differing,
    )
    if gpu:
        percent = round(100 * gpu.peak_bytes / gpu.total_bytes, 1)
        cost.gpus = [GpuCost(uuid=gpu.uuid, peak_bytes=gpu.peak_bytes, peak_percent=percent)]
    return cost


def _blame(cost: Incarnation, member: Member, failure: Failure) -> None:
    """Fills in the outcome: whether this rank has failed, or was ended for another's failure."""
    if failure.rank is None:
        cost.outcome, cost.cause = "ended", str(failure)
    elif failure.rank != cost.rank:
        cost.outcome = cost.cause = "peer rank failed"
        cost.detail = failure.stacks.get(cost.rank or 0)
    else:
        cost.outcome = "ended" if failure.kind in _NO_FAULT else "failed"
        cost.cause, cost.detail = failure.cause, failure.detail or None
        cost.phase, cost.step = str(failure.phase), failure.step
    outcome = member.outcome
    if isinstance(outcome, Failed) and outcome.kind is FailureKind.MEMORY:
        if not outcome.on_gpu:
            cost.host_shortfall_bytes = outcome.shortfall_bytes
            return
        cost.gpus = cost.gpus or [GpuCost()]
        cost.gpus[0].shortfall_bytes = outcome.shortfall_bytes
