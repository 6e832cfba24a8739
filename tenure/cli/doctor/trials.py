"""This module has the doctor's checks that train: real runs of a small job, with real faults.

The job is `examples/doctor_job.py`. Each run is named by the words that the job gets as arguments,
and each word turns on a feature or a fault. At its end the job writes `found.json`, with a digest
of its state. Most checks compare that digest between a run with faults and one without.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

import tenure
from tenure.cli.doctor.finding import CheckFailed, CheckSkipped
from tenure.supervisor.client import Client, RequestFailed
from tenure.supervisor.records.folder import RunFolder, read_json

_JOB = Path(tenure.__file__).parent / "examples" / "doctor_job.py"
_LIMIT_S = 110.0  # For each run, from its own start. Runs wait for their turn without a limit.
_WAITS_FROM = 8  # From this step on, the job's word "waiting" slows it until it is replaced.
_OUTPUT_CHARACTERS = 8000
# These variables of `srun` and `torchrun` would make each run look for other hosts.
_LAUNCHERS = ("SLURM_STEP_", "TORCHELASTIC_", "MASTER_")

_NO_FAULT = "long"
_THREE_FAULTS = "long hungry killed waiting"  # It runs out of memory, is killed, and is replaced.
_WARM_STANDBY = "long killed warm"
_OVERLAPPED = "long killed overlapped"

ON_ANY_MACHINE: tuple[str, ...] = (_NO_FAULT, _THREE_FAULTS, _WARM_STANDBY)
ON_A_GPU = ("mixed", "mixed killed", _OVERLAPPED, "large", "augmented", "augmented deferred")
ON_TWO_RANKS = ("two", "two killed")


@attrs.define
class TrialResult:
    """A `TrialResult` is what a run has left: its folder, the end of its output, and any error."""

    folder: RunFolder
    output: str = ""
    error: str = ""
    gpus: list[dict[str, Any]] = attrs.Factory(list)
    """The GPUs as the status showed them while the run was live."""

    def found(self, name: str) -> Any:
        """Returns an entry of the job's `found.json`. Raises `CheckFailed` if the run failed."""
        if self.error:
            raise CheckFailed(self.error, self.output)
        return (read_json(self.folder.path / "found.json") or {})[name]

    def event(self, kind: str, cause: str = "") -> dict[str, Any]:
        """Returns the run's first event of this kind whose cause contains `cause`."""
        lines = self.folder.events.read_text().splitlines() if self.folder.events.exists() else []
        for event in map(json.loads, lines):
            if event["event"] == kind and cause in event.get("cause", ""):
                return dict(event)
        raise CheckFailed(self.error or f"the run recorded no {kind} event", self.output)


class Trials:
    """`Trials` starts the runs in the background, a few at a time, and offers checks of them.

    A check waits for the runs that it needs, and is skipped if they are not among `runs`. A GPU
    that `is_exclusive` admits one process, so there the runs take turns, and none has a standby.
    """

    def __init__(self, scratch: Path, runs: tuple[str, ...], is_exclusive: bool = False) -> None:
        self._scratch = scratch
        self._is_closed = False
        at_once = 1 if is_exclusive else max(2, min(len(os.sched_getaffinity(0)) // 2, 6))
        self._pool = ThreadPoolExecutor(at_once)
        if is_exclusive:
            runs = tuple(words for words in runs if words != _WARM_STANDBY)
        self._runs: dict[str, Future[TrialResult]] = {
            words: self._pool.submit(self._run, words) for words in runs
        }

    def close(self) -> None:
        """Kills the runs that are still going, and starts no more."""
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        """Yields each check with its name, in the order of the report."""
        yield "training", self._training
        yield "kill", self._kill
        yield "replace", self._replace
        yield "out of memory", self._out_of_memory
        yield "same bits", self._same_bits
        yield "warm standby", self._standby
        yield "mixed precision", lambda: self._compare("mixed", "mixed killed")
        yield "overlapped snapshots", self._overlap
        yield "pinned transfer", self._transfer
        yield "deferred augmentation", self._augmentation
        yield "NVML", self._nvml
        yield "NCCL", lambda: self._compare("two", "two killed")

    def _outcome(self, words: str) -> TrialResult:
        if words not in self._runs:
            raise CheckSkipped("it needs two GPUs" if words in ON_TWO_RANKS else "it needs a GPU")
        return self._runs[words].result()

    def _training(self) -> str:
        return f"100 steps on {self._outcome(_NO_FAULT).found('device')}"

    def _kill(self, words: str = _THREE_FAULTS) -> str:
        seconds = self._outcome(words).event("recovered", "SIGKILL")["seconds"]
        return f"{seconds:.2f} s from SIGKILL to the next new step"

    def _replace(self) -> str:
        return f"paused for {self._outcome(_THREE_FAULTS).event('replaced')['pause_s']:.2f} s"

    def _out_of_memory(self) -> str:
        halved = self._outcome(_THREE_FAULTS).event("halved")
        return f"the microbatch was halved to {halved['microbatch']}"

    def _same_bits(self) -> str:
        self._compare(_NO_FAULT, _THREE_FAULTS)
        return "after those three faults, as with none"

    def _standby(self) -> str:
        if _WARM_STANDBY not in self._runs:
            raise CheckSkipped("the GPU is in exclusive-process mode, and so admits no standby")
        self._compare(_NO_FAULT, _WARM_STANDBY)
        self._outcome(_WARM_STANDBY).event("standby")
        return f"{self._kill(_WARM_STANDBY)}, with the same bits"

    def _compare(self, reference: str, disturbed: str) -> str:
        """Checks that the disturbed run was really killed, and still ended with the same bits."""
        outcome = self._outcome(disturbed)
        if outcome.found("bits") != self._outcome(reference).found("bits"):
            raise CheckFailed("the bits differ from those of a run with no fault", outcome.output)
        outcome.event("recovered", "SIGKILL")
        return "the same bits after a kill"

    def _overlap(self) -> str:
        if not self._outcome(_OVERLAPPED).found("overlaps"):
            raise CheckFailed(
                "the state changed while it was copied, so later copies paused the training"
            )
        return self._compare(_NO_FAULT, _OVERLAPPED)

    def _transfer(self) -> str:
        is_direct = self._outcome("large").found("is_direct")
        route = "straight from shared memory" if is_direct else "through buffers"
        return f"batches arrive whole, {route}"

    def _augmentation(self) -> str:
        in_workers, on_device = (
            self._last_batch("augmented"),
            self._last_batch("augmented deferred"),
        )
        difference = float((in_workers - on_device).abs().max())
        if not difference < 1e-3:  # Put this way round, a NaN fails too.
            raise CheckFailed(f"the device's result is up to {difference:.2g} from the workers'")
        return f"within {difference:.1g} of the workers' result"

    def _last_batch(self, words: str) -> Any:
        import torch

        outcome = self._outcome(words)
        outcome.found("bits")  # This raises if the run failed.
        return torch.load(outcome.folder.path / "batch.pt")

    def _nvml(self) -> str:
        self._outcome("mixed")  # This skips the check on a machine without a GPU.
        gpus = self._outcome(_THREE_FAULTS).gpus
        used = [gpu for gpu in gpus if gpu["consumers"] and gpu["used_bytes"]]
        if not used:
            raise CheckFailed("it does not report the GPU that trained, so no standby will use one")
        found = f"it reports GPU {used[0]['index']}"
        return found if used[0]["run_bytes"] else f"{found}, but no PIDs"

    def _run(self, words: str) -> TrialResult:
        """Runs `tenure start` on the job to its end, in one of the pool's threads."""
        outcome = TrialResult(RunFolder(self._scratch / words.replace(" ", "-")))
        ranks = 2 if words in ON_TWO_RANKS else 1
        command = [sys.executable, "-P", "-m", "tenure", "start", str(_JOB)]
        command += ["--run-dir", str(outcome.folder.path), "--ranks", str(ranks)]
        command += ["--", *words.split()]
        env = {name: v for name, v in os.environ.items() if not name.startswith(_LAUNCHERS)}
        env.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        with open(outcome.folder.path.with_suffix(".log"), "w+", errors="replace") as log:
            process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            try:
                self._watch(process, outcome, words)
            finally:
                process.kill()
                process.wait()
            log.seek(0)
            outcome.output = log.read()[-_OUTPUT_CHARACTERS:]
        if process.returncode and not outcome.error:
            lines = outcome.output.strip().splitlines() or [f"status {process.returncode}"]
            causes = [line for line in lines if "failed (" in line or "): " in line]
            outcome.error = (causes or lines)[-1]
        return outcome

    def _watch(self, process: "subprocess.Popen[bytes]", outcome: TrialResult, words: str) -> None:
        """Waits for the run until its deadline, and replaces its code if it waits for that."""
        client = Client(outcome.folder)
        request = None
        deadline_s = time.monotonic() + _LIMIT_S
        while process.poll() is None and not self._is_closed:
            if time.monotonic() > deadline_s:
                outcome.error = f"the run had not ended after {_LIMIT_S:g} s"
                return
            time.sleep(0.1)
            with contextlib.suppress(RequestFailed, TimeoutError):
                if "waiting" in words and not request:
                    status = client.status(timeout=2)
                    is_measured = not status["gpus"] or any(g["consumers"] for g in status["gpus"])
                    # The GPUs' figures may lag, so they get a few slow steps to turn up.
                    if status["step"] >= (_WAITS_FROM if is_measured else _WAITS_FROM + 6):
                        outcome.gpus = status["gpus"]
                        request = client.replace(args=words.replace("waiting", "").split())
