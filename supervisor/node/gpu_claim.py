"""This module keeps the runs on one machine from taking each other's GPUs unasked.

Before code runs, its run *takes* the GPUs that the code is expected to use. If another run holds
one of them, that is refused, unless the user has chosen the GPU with `--gpus` or
`CUDA_VISIBLE_DEVICES`. Once the code trains, the run holds the GPUs that it is seen to use, and any
that `--gpus` has named. So a script that stays on the CPU holds none.

A paused run holds none either, since a pause is for freeing them, and must take them again to go
on. A run on several hosts keeps them, since one host's refusal could not stop the others.

Tenure's own short runs, for `check` and for the replay of past steps, keep to the free GPUs.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Set

import attrs

from tenure.actors.template.code import Code
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.supervisor.launch import Launch
from tenure.supervisor.node.gpu_choice import (
    MASK,
    GpuNeed,
    listed,
    need_of,
    seen_under,
    variables_for,
)
from tenure.supervisor.node.gpus import HostGpu, host_gpus, used_by
from tenure.supervisor.records.gpu_holds import GpuHolds, Holders
from tenure.supervisor.records.journal import Journal


def choose_gpus(text: str | None) -> None:
    """Applies `--gpus` to this process's environment. Raises `JobError` for a wrong value."""
    if text is not None:
        os.environ.update(variables_for(text, host_gpus(), os.environ.get(MASK)))


def hide_held_gpus() -> str:
    """Lets this process and its children see only the free GPUs, unless the user has chosen some.

    Returns who holds the others, in words, or "" if none is held.
    """
    if MASK in os.environ or not (gpus := host_gpus()):
        return ""
    with GpuHolds().turn() as holders:
        free = [gpu for gpu in gpus if gpu.uuid not in holders]
    choose_gpus(_flag(free) or "none")  # Runs that it starts then count as having asked for these.
    return _who_holds(set(gpus) - set(free), holders)


class GpuClaim:
    """The GPUs that one host of a run holds. `choose_gpus` must have been called before."""

    def __init__(self, launch: Launch, name: str, journal: Journal) -> None:
        self._name = f"{name} (host {launch.cluster.node})" if launch.cluster.nodes > 1 else name
        self._journal = journal
        self._holds = GpuHolds()
        self._gpus = [] if os.environ.get(MASK) == "" else host_gpus()
        self._has_flag = launch.gpus is not None
        self._named = set(seen_under(os.environ[MASK], self._gpus) if self._has_flag else ())
        self._is_brief = bool(launch.audit or launch.rewind)
        self._is_asked = MASK in os.environ
        self._held: set[HostGpu] = set()
        self._need = GpuNeed()
        """What the run's own code is expected to use."""
        self._used: set[HostGpu] | None = None
        """The GPUs that it has been seen to use, once it has trained."""
        self._ranks = 0
        self._is_changing = False
        """GPUs have been taken for new code, so the old code's use says nothing of the need."""
        self._is_live = False
        self._requests = 0
        self._hidden = ""
        """Who holds the GPUs that a short run keeps off, in words."""
        if self._is_brief and not self._is_asked:
            self._keep_to_free_gpus()

    @property
    def numbers(self) -> list[int]:
        """The GPUs that are held, as `nvidia-smi` numbers them."""
        return sorted(gpu.index for gpu in self._held)

    def take(self, code: Code, ranks: int, seen_by_torch: int) -> None:
        """Takes the GPUs for the run's code, or raises `JobError` and takes none."""
        self._follow(self._take(code, ranks, seen_by_torch), ranks)

    def take_for_new_code(self, code: Code, ranks: int, seen_by_torch: int) -> None:
        """Takes those that a replacement needs besides. They stay taken until `keep`."""
        self._take(code, ranks, seen_by_torch)
        self._is_changing = True

    def keep(self, code: Code, ranks: int, seen_by_torch: int) -> None:
        """Notes which code is the run's, as it begins and at the end of each replacement."""
        self._follow(self._need_of(code, ranks, seen_by_torch), ranks)
        self._is_changing, self._is_live = False, True

    def observe(self, consumers: Collection[tuple[int | None, str | None]]) -> None:
        """Holds what the training uses. Each consumer has its process ID, and its GPU's UUID."""
        if not self._gpus:
            return
        uuids = used_by({pid for pid, _ in consumers})
        reported = {uuid for _, uuid in consumers if uuid}
        used = {gpu for gpu in self._gpus if gpu.uuid in (uuids or reported)}
        # In a container NVML may not know our processes, and torch reports only one GPU for each.
        if reported and not uuids and self._need.takes_all:
            used |= self._need.gpus
        if not self._is_changing:
            self._used = used
        wanted = used | self._named | (self._held if self._is_changing else set())
        if wanted != self._held:
            with self._holds.turn() as holders:
                self._hold(wanted, holders)

    @contextlib.contextmanager
    def serving(self, is_paused: Callable[[], bool], *, runs_code: bool) -> Iterator[None]:
        """Surrounds a request. A paused run has its GPUs only while it serves one that needs them.

        Raises `JobError` if another run has taken them meanwhile.
        """
        if runs_code and is_paused():
            self._add(self._expected(self._need), self._need, self._ranks)
        self._requests += runs_code
        try:
            yield
        finally:
            self._requests -= runs_code
            if is_paused() and not self._requests:
                self.release()

    def release(self) -> None:
        self._held = set()
        self._holds.close()

    def _take(self, code: Code, ranks: int, seen_by_torch: int) -> GpuNeed:
        need = self._need_of(code, ranks, seen_by_torch)
        if self._has_flag and need.own_mask not in (None, os.environ[MASK]):
            raise JobError(
                f"{wording.program()} or its launcher sets {MASK}={need.own_mask}, which would "
                "undo --gpus; take out one of the two"
            )
        if self._named and not seen_by_torch:
            raise JobError("--gpus names a GPU, but torch cannot use CUDA; see `tenure doctor`")
        if self._hidden and need.gpus and ranks > seen_by_torch:
            raise JobError(_to_share_briefly(self._hidden, self._gpus[:ranks]))
        self._add(self._expected(need), need, ranks)
        return need

    def _expected(self, need: GpuNeed) -> Set[HostGpu]:
        """Corrects what some code seems to need by what the run's own code has been seen to use."""
        if self._used is None:
            return need.gpus
        only_seemed_to_need_any = bool(self._need.gpus) and not self._used
        return self._used if need == self._need or only_seemed_to_need_any else need.gpus

    def _follow(self, need: GpuNeed, ranks: int) -> None:
        if need != self._need:
            self._used = None
        self._need, self._ranks = need, ranks

    def _need_of(self, code: Code, ranks: int, seen_by_torch: int) -> GpuNeed:
        if not self._gpus:
            return GpuNeed()
        need = need_of(code, ranks, self._gpus, os.environ)
        return need if seen_by_torch else attrs.evolve(need, gpus=frozenset())

    def _keep_to_free_gpus(self) -> None:
        """With no GPU free it hides none, so that it is refused and does not run on the CPU."""
        if self._gpus:
            with self._holds.turn() as holders:
                free = [gpu for gpu in self._gpus if gpu.uuid not in holders]
            if 0 < len(free) < len(self._gpus):
                choose_gpus(_flag(free))
                self._hidden = _who_holds(set(self._gpus) - set(free), holders)

    def _add(self, gpus: Set[HostGpu], need: GpuNeed, ranks: int) -> None:
        if not (wanted := self._held | self._named | gpus) - self._held:
            return
        with self._holds.turn() as holders:
            taken = {gpu for gpu in wanted - self._held if gpu.uuid in holders}
            if taken and not (self._is_asked or need.own_mask is not None):
                raise JobError(self._refusal(taken, holders, need, ranks))
            self._hold(wanted, holders)

    def _hold(self, gpus: set[HostGpu], holders: Holders) -> None:
        if shared := {gpu for gpu in gpus - self._held if gpu.uuid in holders}:
            message = f"{_who_holds(shared, holders)}; this run shares that memory and time"
            self._journal.say("gpus_shared", message, "yellow", gpus=_numbers(shared))
        self._held = gpus
        self._holds.write(self._name, [gpu.uuid for gpu in gpus])

    def _refusal(self, taken: set[HostGpu], holders: Holders, need: GpuNeed, ranks: int) -> str:
        """Says who holds the GPUs, and what to type for free ones or to share."""
        cause = _who_holds(taken, holders)
        free = [gpu for gpu in self._gpus if gpu.uuid not in holders or gpu in self._held]
        best = [*free, *(gpu for gpu in self._gpus if gpu not in free)][:ranks]
        if self._is_brief:
            return _to_share_briefly(cause, best)
        sharing = _flag(best)
        if self._is_live:
            how = "" if len(free) >= ranks else " to share"
            return (
                f"{cause}. Stop or pause that run first, or stop this one and start it again with "
                f"`--gpus {sharing}`{how}"
            )
        if need.takes_all and free:
            cause += f", and {wording.program()} may use any GPU that it sees"
        if len(free) >= ranks:
            sharing = _flag([*sorted(taken, key=self._gpus.index), *free][:ranks])
            return (
                f"{cause}. {_are(free)} free: add `--gpus {_flag(free[:ranks])}`. "
                f"To share, add `--gpus {sharing}`"
            )
        rest = f"only {_are(free)} free" if free else "no GPU is free"
        return f"{cause}, and {rest}. To share, add `--gpus {sharing}`; for the CPU, `--gpus none`"


def _to_share_briefly(cause: str, gpus: Collection[HostGpu]) -> str:
    """Not every command that makes a short run has `--gpus`."""
    return f"{cause}. To share, put `{MASK}={_flag(gpus)}` before this command"


def _numbers(gpus: Collection[HostGpu]) -> list[int]:
    return sorted(gpu.index for gpu in gpus)


def _flag(gpus: Collection[HostGpu]) -> str:
    return ",".join(map(str, _numbers(gpus)))


def _are(gpus: Collection[HostGpu]) -> str:
    return f"{listed(_numbers(gpus))} {'are' if len(gpus) > 1 else 'is'}"


def _who_holds(gpus: Set[HostGpu], holders: Holders) -> str:
    """Returns a phrase such as "GPUs 0,1 are held by the run baseline" for each holder."""
    by_runs: dict[tuple[str, ...], list[HostGpu]] = {}
    for gpu in sorted(gpus, key=lambda gpu: gpu.index):
        by_runs.setdefault(tuple(sorted(holders[gpu.uuid])), []).append(gpu)
    return ", and ".join(
        f"{_are(held)} held by the {'runs' if len(names) > 1 else 'run'} {', '.join(names)}"
        for names, held in by_runs.items()
    )
