"""This module describes a live run as one JSON object, which `tenure status --json` prints.

The dashboard polls it every second, and `status.json` holds a copy. So its size does not grow with
the slots or the steps. Its keys are public, and documented in docs/formats.md.
"""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import attrs
import psutil

from tenure.actors.ledger.protocol import View
from tenure.actors.phases import Phase
from tenure.actors.runtime.child import Child
from tenure.job.cursor import LaneMark
from tenure.supervisor.control.bottleneck import Bottleneck, Measurements, bottleneck
from tenure.supervisor.control.controller import RunController
from tenure.supervisor.node.context import ActorRecord
from tenure.supervisor.node.gpus import Gpus
from tenure.supervisor.node.rank_group import RankGroup
from tenure.supervisor.policy.commands import RunState
from tenure.supervisor.policy.view import RunView
from tenure.supervisor.records.last_status import blank_status
from tenure.supervisor.records.masking import masked

ROLES = ("ledger", "loader", "collator", "coordinator", "consumer")
"""The status lists actors of these roles, in this order. Any other process is among `helpers`."""
_USAGE_S = 2.0
_NOT_KNOWN_OF_A_SCRIPT = dict.fromkeys(("epoch", "batch_size", "samples_per_s"))


class StatusBuilder:
    """`StatusBuilder` gathers the status from this host's node, its ledger and the kernel.

    `view` returns the run's state as its policy sees it.
    """

    def __init__(self, course: RunController, view: Callable[[], RunView]) -> None:
        self.view = view
        self._course = course
        self._node = course.node
        self._ledger_view: View | None = None
        self._gpus = Gpus()
        self._gpu_entries: list[dict[str, Any]] = []
        self._processes: dict[int, psutil.Process] = {}
        self._usage: dict[int | None, tuple[float, int]] = {}
        self._measured_s = 0.0
        self._began_s = time.time()

    async def fresh(self) -> dict[str, Any]:
        """Asks the ledger about the slots, and then returns the status."""
        if self._node.has_begun and self._node.pipelines:
            self._ledger_view = await self._node.pipelines.current.view() or self._ledger_view
        return self.now()

    def now(self) -> dict[str, Any]:
        """Returns the status without waiting, with the slots as the ledger last described them."""
        node, context, view = self._node, self._node.context, self.view()
        records = context.records.values()
        actors = [each for each in records if each.role in ROLES and self._is_in_use(each)]
        actors.sort(key=lambda actor: ROLES.index(actor.role))
        self._measure([actor.running for actor in actors if actor.running])
        helpers = context.templates.helpers()
        helpers += [("standby", child) for child in node.standbys.children()]
        helpers += [
            (s.role, s.running)
            for s in context.records.values()
            if s.running and s.role not in ROLES
        ]
        status: dict[str, Any] = {
            **blank_status(context.folder, node.launch.code.path),
            "state": view.state,
            "is_script": node.launch.code.script is not None,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "time": time.time(),
            "started": self._began_s,
            "gpus": self._gpu_entries,
            "held_gpus": context.gpus.numbers,
            "actors": [self._actor(actor) for actor in actors],
            "helpers": [{"name": c.name, "role": role, "pid": c.pid} for role, c in helpers],
            "events": list(context.journal.recent),
            "troubles": list(context.journal.troubles),
            "nodes": node.launch.cluster.nodes,
            "node": node.launch.cluster.node,
            "standby": node.standbys.describe(),
            "waits": context.waits.overdue(),
        }
        if node.has_begun:
            status |= self._progress(view) | self._slots()
        status |= self._course.shared_status()
        status["hosts"] = list(map(attrs.asdict, status["hosts"]))
        if view.awaited:
            status |= {"phase": "waiting for hosts", "bottleneck": view.awaited}
            status["needs_attention"] = True
        elif waits := [f"{what} has taken {n} s so far" for what, n in status["waits"].items()]:
            status["bottleneck"] = f"{'; '.join(waits)}: `tenure stack` shows where"
            status["needs_attention"] = True
        return status

    def history(self) -> dict[str, Any]:
        """Returns the curves. They are larger than the status, so they are asked for separately."""
        progress = self._node.progress
        curves = progress.metrics.curves if self._node.has_begun else {}
        return {
            "curves": {name: curve.points() for name, curve in curves.items()},
            "extremes": {name: curve.extremes() for name, curve in curves.items()},
            "marks": list(progress.marks),
            f"{progress.unit}_per_s": list(progress.throughput.history),
        }

    def _progress(self, view: RunView) -> dict[str, Any]:
        """Returns the keys that only a run that has begun has."""
        node = self._node
        rank_group = node.rank_group
        throughput = node.progress.throughput
        generation = node.generations.adopted
        plan, step, snapshot = node.plan, node.step, node.snapshots.current
        running = view.state is RunState.RUNNING
        speed = throughput.steps_per_s(time.monotonic()) if running else 0.0
        total = node.progress.total_steps(plan.schedule, step)
        verdict, slow_rank = Bottleneck(), None
        if running and rank_group and rank_group.entered:
            verdict, slow_rank = self._bottleneck(rank_group), throughput.slow_rank.found
        status = {
            "id": node.identity["id"],
            "job": generation.job.code.path,
            "args": masked(generation.job.code.args),
            "code": generation.id,
            "step": step,
            "total_steps": total,
            "epoch": plan.schedule.epoch(node.position),
            "epochs": plan.summary.epochs,
            "lanes": self._lanes(),
            "epoch_steps": plan.schedule.epoch_steps,
            "phase": self._phase(rank_group, running) if rank_group else None,
            "frontier": plan.schedule.batches.end(step),
            "batch_size": plan.summary.ids_per_step,
            "generation": generation.number,
            "microbatch": plan.microbatch,
            "ranks": plan.ranks,
            "workers": node.workers,
            "batch_bytes": node.batch_bytes,
            "samples_per_s": round(speed * throughput.step_samples, 1),
            "steps_per_s": round(speed, 3),
            "left_s": round(max(total - step, 0) / speed, 1) if speed and total else None,
            "bottleneck": verdict.text,
            "needs_attention": verdict.needs_attention,
            "slow_rank": slow_rank and attrs.asdict(slow_rank),
            "time_shares": throughput.shares,
            "logged": node.progress.metrics.latest,
            "snapshot": snapshot and {"step": snapshot.position.step, "time": snapshot.taken_s},
            "checkpoint": node.checkpoints.last,
            "failure": node.context.journal.masker.mask(view.failure),
            "totals": node.costs.report(node.costs.ended, rank_group).totals.to_json(),
        }
        return status | _NOT_KNOWN_OF_A_SCRIPT if plan.summary.is_script else status

    def _phase(self, rank_group: RankGroup, is_running: bool) -> str:
        schedule = self._node.plan.schedule
        if not rank_group.entered:
            return "restarting" if is_running else "setting up"
        if rank_group.spec.until:  # Only an attempt that replays for a rewind has a set end.
            return "replaying"
        has_left_loop = rank_group.assignment.is_script and rank_group.position.evaluated
        if has_left_loop or schedule.is_final(rank_group.position):
            return "finishing"
        return "evaluation" if schedule.evaluation_due(rank_group.position) else "training"

    def _lanes(self) -> list[dict[str, Any]]:
        """Describes each lane of a stream. For any other kind of data the list is empty."""
        node, replaying = self._node, self._node.context.feeding.replaying
        marks = node.position.cursor.lanes or map(LaneMark, range(node.plan.lanes))
        return [
            {
                "lane": mark.lane,
                "node": mark.lane % node.plan.nodes,
                "position": mark.position,
                "ended": mark.is_ended,
                "replayed": replaying[mark.lane].done if mark.lane in replaying else None,
            }
            for mark in marks
        ]

    def _bottleneck(self, rank_group: RankGroup) -> Bottleneck:
        if replays := list(self._node.context.feeding.replaying.values()):
            done, total = self._node.context.feeding.replay_progress()
            return Bottleneck(
                f"replaying the stream, {done:,} of {total:,} items: {replays[0].reason}"
            )
        throughput, now_s = self._node.progress.throughput, time.monotonic()
        first, counts = rank_group.members[0], self._ledger_view.counts if self._ledger_view else {}
        busy_cores = sum(cpu for cpu, _ in self._usage.values()) / 100
        plan, slow = self._node.plan, throughput.slow_rank.found
        # A script's phase does not follow its step, so it would always read "forward".
        phase = Phase(first.child.last_beat().phase)
        doing = "in a step" if plan.summary.is_script and phase is Phase.FORWARD else phase
        signs = Measurements(
            shares=throughput.shares,
            workers=self._node.workers,
            still_s=throughput.still_s(now_s),
            starved_s=throughput.stalled_s(now_s),
            doing=f"rank {first.rank}, {doing}",
            slow_rank=slow,
            slow_host=slow.rank // len(plan.own_ranks) if slow and plan.nodes > 1 else None,
            are_slots_full=not (counts.get("free", 1) or counts.get("loading")),
            are_cores_full=busy_cores > 0.85 * len(os.sched_getaffinity(0)),
            snapshot_gap=throughput.snapshot_gap,
            retained_steps=rank_group.assignment.retained_steps,
            policy=rank_group.assignment.policy,
            lanes=len(plan.own_lanes),
        )
        return bottleneck(signs)

    def _slots(self) -> dict[str, Any]:
        """Returns the keys that come from the ledger: the slots, the leases and the evaluation."""
        view, node = self._ledger_view, self._node
        if view is None or node.pipelines is None:
            return {}
        slots = {
            **view.counts,
            "slot_bytes": node.pipelines.current.sizing.slot_bytes,
            "map": view.spans,
        }
        slots |= {"mark": view.mark, "frontier": view.frontier, "limit": view.limit}
        slots["portion"] = (
            node.pipelines.current.portion.count,
            node.pipelines.current.portion.ids_per_step,
        )
        sets = node.plan.lengths.sets
        return {
            "slots": slots,
            "leases": [attrs.asdict(lease) for lease in view.leases] if node.rank_group else [],
            "evaluation": {
                name: {"done": view.evaluated.get(name, 0), "size": size}
                for name, size in sets.items()
            },
        }

    def _is_in_use(self, actor: ActorRecord) -> bool:
        """Whether to list an actor. A replacement with fewer ranks or no collators
        leaves some over.
        """
        if actor.role == "collator":
            return actor.running is not None
        if actor.role != "consumer" or actor.running:
            return True
        return int(actor.name.rpartition("-")[2]) in self._node.plan.own_ranks

    def _actor(self, actor: ActorRecord) -> dict[str, Any]:
        child = None if self.view().has_ended else actor.running
        if child is None:
            state = "exited"
        elif child.pid is None or not child.started.done():
            state = "starting"
        else:
            state = "stopped" if child.stopped else "parked" if actor.parked else "running"
        mask = self._node.context.journal.masker.mask
        cpu, memory = self._usage.get(child.pid if child else None, (None, None))
        return {
            "name": actor.name,
            "role": actor.role,
            "pid": child.pid if child else None,
            "state": state,
            "restarts": actor.restarts,
            "cpu_percent": cpu,
            "memory_bytes": memory,
            "last_exit": mask(actor.last_exit.cause)[:200] if actor.last_exit else None,
        }

    def _measure(self, children: list[Child]) -> None:
        """Updates the actors' CPU and memory and the GPUs' figures, at most every two seconds.

        A new actor is measured at once. The `psutil.Process` objects are kept, since each reports
        the CPU use since it was last asked.
        """
        pids = [child.pid for child in children if child.pid]
        due = time.monotonic() - self._measured_s > _USAGE_S
        if not due and all(pid in self._usage for pid in pids):
            return
        if due:
            self._measured_s, self._usage = time.monotonic(), {}
            self._processes = {pid: self._processes[pid] for pid in pids if pid in self._processes}
        for pid in set(pids) - self._usage.keys():
            with contextlib.suppress(psutil.Error):
                process = self._processes[pid] = self._processes.get(pid) or psutil.Process(pid)
                self._usage[pid] = process.cpu_percent(), process.memory_info().rss
        members = self._node.rank_group.members if self._node.rank_group else []
        self._gpu_entries = self._gpus.read(
            {m.record.name: (m.child.pid, m.metered.gpu) for m in members if m.metered.gpu}
        )
