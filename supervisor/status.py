"""The run as one JSON object. Its size does not grow with the slots or the steps."""

import contextlib
import os
import time
from typing import Any

import attrs
import psutil

from ..actors.ledger.protocol import View
from ..actors.runtime.child import Child
from .context import Seat
from .gpus import Gpus
from .training import ENDED, Training

ROLES = ("ledger", "loader", "coordinator", "consumer")
_USAGE_S = 2.0


class Status:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._view: View | None = None
        self._gpus = Gpus()
        self._gpu_entries: list[dict[str, Any]] = []
        self._processes: dict[int, psutil.Process] = {}
        self._usage: dict[int | None, tuple[float, int]] = {}
        self._measured_s = 0.0
        self._began_s = time.time()

    async def fresh(self) -> dict[str, Any]:
        if self._training.prepared:
            self._view = await self._training.supply.view() or self._view
        return self.now()

    def now(self) -> dict[str, Any]:
        training, context = self._training, self._training.context
        seats = sorted(
            (
                seat
                for seat in context.seats.values()
                if seat.role in ROLES and self._is_in_use(seat)
            ),
            key=lambda seat: ROLES.index(seat.role),
        )
        self._measure([seat.occupant for seat in seats if seat.occupant])
        helpers = context.templates.helpers()
        helpers += [
            (s.role, s.occupant)
            for s in context.seats.values()
            if s.occupant and s.role not in ROLES
        ]
        status: dict[str, Any] = {
            "state": training.state,
            "dir": str(context.folder.path),
            "job": training.launch.code.path,
            "pid": os.getpid(),
            "time": time.time(),
            "started": self._began_s,
            **dict.fromkeys(("generation", "microbatch", "ranks", "total_steps")),
            "step": 0,
            "frontier": 0,
            "slots": {},
            "leases": [],
            "gpus": self._gpu_entries,
            "actors": [self._actor(seat) for seat in seats],
            "helpers": [{"name": c.name, "role": role, "pid": c.pid} for role, c in helpers],
            "events": list(context.journal.recent),
        }
        if training.prepared:
            status |= self._progress() | self._slots()
        return status | training.shared_status()

    def history(self) -> dict[str, Any]:
        training = self._training
        curves = training.metrics.curves if training.prepared else {}
        return {
            "curves": {name: curve.points() for name, curve in curves.items()},
            "marks": list(training.marks),
            "samples_per_s": list(training.pace.history),
        }

    def _progress(self) -> dict[str, Any]:
        training, term = self._training, self._training.term
        setup = training.adopted
        plan, step, snapshot = setup.plan, training.step, training.snapshots.current
        running = training.state == "running"
        speed = training.pace.steps_per_s(time.monotonic()) if running else 0.0
        phase = None
        if term and not term.entered:
            phase = "restarting" if running else "assignment up"
        elif term:
            phase = "evaluation" if plan.schedule.evaluation_due(term.position) else "training"
            phase = "finishing" if plan.schedule.is_final(term.position) else phase
        return {
            "id": training.identity["id"],
            "job": setup.generation.code.path,
            "step": step,
            "total_steps": plan.schedule.total_steps,
            "epoch": plan.schedule.epoch(step),
            "epoch_steps": plan.schedule.epoch_steps,
            "phase": phase,
            "frontier": step * plan.outline.batch_size,
            "batch_size": plan.outline.batch_size,
            "generation": setup.generation.number,
            "microbatch": plan.microbatch,
            "ranks": plan.ranks,
            "workers": training.supply.workers,
            "samples_per_s": round(speed * plan.outline.batch_size, 1),
            "left_s": round(max(plan.schedule.total_steps - step, 0) / speed, 1) if speed else None,
            "bottleneck": training.pace.bottleneck(training.supply.workers) if running else "",
            "time_shares": training.pace.shares,
            "logged": training.metrics.latest,
            "snapshot": snapshot and {"step": snapshot.position.step, "time": snapshot.taken_s},
            "checkpoint": training.checkpoints.last,
            "failure": str(training.failure) if training.failure else None,
            "totals": training.costs.report(training.costs.ended, term).totals.to_json(),
        }

    def _slots(self) -> dict[str, Any]:
        view, training = self._view, self._training
        if view is None:
            return {}
        slots = {**view.counts, "slot_bytes": training.supply.sizing.slot_bytes, "map": view.spans}
        slots |= {"mark": view.mark, "frontier": view.frontier, "limit": view.limit}
        slots["portion"] = training.supply.portion.count, training.supply.portion.batch_size
        sets = training.setup.plan.lengths.sets
        return {
            "slots": slots,
            "leases": [attrs.asdict(lease) for lease in view.leases] if training.term else [],
            "evaluation": {
                name: {"done": view.evaluated.get(name, 0), "size": size}
                for name, size in sets.items()
            },
        }

    def _is_in_use(self, seat: Seat) -> bool:
        """Fewer ranks leave seats behind."""
        if seat.role != "consumer" or seat.occupant:
            return True
        return int(seat.name.rpartition("-")[2]) in self._training.setup.plan.own_ranks

    def _actor(self, seat: Seat) -> dict[str, Any]:
        child = None if self._training.state in ENDED else seat.occupant
        if child is None:
            state = "exited"
        elif child.pid is None or not child.started.done():
            state = "starting"
        else:
            state = "stopped" if child.stopped else "parked" if seat.parked else "running"
        cpu, memory = self._usage.get(child.pid if child else None, (None, None))
        return {
            "name": seat.name,
            "role": seat.role,
            "pid": child.pid if child else None,
            "state": state,
            "restarts": seat.restarts,
            "cpu_percent": cpu,
            "memory_bytes": memory,
            "last_exit": seat.last_exit.cause[:200] if seat.last_exit else None,
        }

    def _measure(self, children: list[Child]) -> None:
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
        members = self._training.term.members if self._training.term else []
        self._gpu_entries = self._gpus.read(
            {m.seat.name: (m.child.pid, m.metered.gpu) for m in members if m.metered.gpu}
        )
