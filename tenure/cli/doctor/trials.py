"""Real runs of a small job, with real faults, and what they show."""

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
_LIMIT_S = 110.0
_WAITS_FROM = 8
_OUTPUT_CHARACTERS = 8000
# A launcher's would have each of these runs look for other hosts.
_LAUNCHERS = ("SLURM_STEP_", "TORCHELASTIC_", "MASTER_")

ON_ANY_MACHINE = ("long", "long hungry killed waiting", "long killed warm")
ON_A_GPU = (
    *("mixed", "mixed killed", "long killed overlapped"),
    *("large", "augmented", "augmented deferred"),
)
ON_TWO_RANKS = ("two", "two killed")


@attrs.define
class TrialResult:
    folder: RunFolder
    output: str = ""
    error: str = ""
    gpus: list[dict[str, Any]] = attrs.Factory(list)
    """As the live run's status had them."""

    def found(self, name: str) -> Any:
        if self.error:
            raise CheckFailed(self.error, self.output)
        return (read_json(self.folder.path / "found.json") or {})[name]

    def event(self, kind: str, cause: str = "") -> dict[str, Any]:
        lines = self.folder.events.read_text().splitlines() if self.folder.events.exists() else []
        for event in map(json.loads, lines):
            if event["event"] == kind and cause in event.get("cause", ""):
                return dict(event)
        raise CheckFailed(self.error or f"the run recorded no {kind} event", self.output)


class Trials:
    def __init__(self, scratch: Path, runs: tuple[str, ...]) -> None:
        """Each run is named by the job's arguments. They begin at once."""
        self._scratch, self._deadline_s = scratch, time.monotonic() + _LIMIT_S
        self._pool = ThreadPoolExecutor(max(2, min(len(os.sched_getaffinity(0)) // 2, 6)))
        self._runs: dict[str, Future[TrialResult]] = {
            w: self._pool.submit(self._run, w) for w in runs
        }

    def close(self) -> None:
        self._deadline_s = 0.0
        self._pool.shutdown(cancel_futures=True)

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        yield from (("training", self._training), ("kill", self._kill), ("replace", self._replace))
        yield from (("out of memory", self._out_of_memory), ("same bits", self._same_bits))
        yield "warm standby", self._standby
        yield "mixed precision", lambda: self._compare("mixed", "mixed killed")
        yield from (("overlapped snapshots", self._overlap), ("pinned transfer", self._transfer))
        yield from (("deferred augmentation", self._augmentation), ("NVML", self._nvml))
        yield "NCCL", lambda: self._compare("two", "two killed")

    def _outcome(self, words: str) -> TrialResult:
        if words not in self._runs:
            raise CheckSkipped("it needs two GPUs" if words in ON_TWO_RANKS else "it needs a GPU")
        return self._runs[words].result()

    def _training(self) -> str:
        return f"100 steps on {self._outcome(ON_ANY_MACHINE[0]).found('device')}"

    def _kill(self, words: str = ON_ANY_MACHINE[1]) -> str:
        seconds = self._outcome(words).event("recovered", "SIGKILL")["seconds"]
        return f"{seconds:.2f} s from SIGKILL to the next new step"

    def _replace(self) -> str:
        return f"paused for {self._outcome(ON_ANY_MACHINE[1]).event('replaced')['pause_s']:.2f} s"

    def _out_of_memory(self) -> str:
        halved = self._outcome(ON_ANY_MACHINE[1]).event("halved")
        return f"the microbatch was halved to {halved['microbatch']}"

    def _same_bits(self) -> str:
        self._compare(*ON_ANY_MACHINE[:2])
        return "after those three faults, as with none"

    def _standby(self) -> str:
        self._compare(ON_ANY_MACHINE[0], words := ON_ANY_MACHINE[2])
        self._outcome(words).event("standby")
        return f"{self._kill(words)}, with the same bits"

    def _compare(self, calm: str, rough: str) -> str:
        outcome = self._outcome(rough)
        if outcome.found("bits") != self._outcome(calm).found("bits"):
            raise CheckFailed("the bits differ from those of a run with no fault", outcome.output)
        outcome.event("recovered", "SIGKILL")
        return "the same bits after a kill"

    def _overlap(self) -> str:
        if not self._outcome(words := "long killed overlapped").found("overlaps"):
            raise CheckFailed("a snapshot was torn, so the later ones did not overlap")
        return self._compare(ON_ANY_MACHINE[0], words)

    def _transfer(self) -> str:
        is_direct = self._outcome("large").found("is_direct")
        return (
            f"batches arrive whole, {'straight from the slots' if is_direct else 'through buffers'}"
        )

    def _augmentation(self) -> str:
        import torch

        outcomes = [self._outcome(words) for words in ("augmented", "augmented deferred")]
        early, late = (torch.load(o.folder.path / "batch.pt") for o in outcomes if o.found("bits"))
        if not (difference := float((early - late).abs().max())) < 1e-3:
            raise CheckFailed(f"the device's result is up to {difference:.2g} from the workers'")
        return f"within {difference:.1g} of the workers' result"

    def _nvml(self) -> str:
        outcome = self._outcome("mixed") and self._outcome(ON_ANY_MACHINE[1])
        if not (used := [gpu for gpu in outcome.gpus if gpu["consumers"] and gpu["used_bytes"]]):
            raise CheckFailed("it does not report the GPU that trained, so no standby will use one")
        return f"it reports GPU {used[0]['index']}" + ", but no PIDs" * (not used[0]["run_bytes"])

    def _run(self, words: str) -> TrialResult:
        outcome = TrialResult(RunFolder(self._scratch / words.replace(" ", "-")))
        command = [sys.executable, "-P", "-m", "tenure", "start", _JOB, "--run-dir"]
        command += [outcome.folder.path, "--ranks", str(1 + (words in ON_TWO_RANKS))]
        env = {name: v for name, v in os.environ.items() if not name.startswith(_LAUNCHERS)}
        env.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        with open(outcome.folder.path.with_suffix(".log"), "w+", errors="replace") as log:
            process = subprocess.Popen(
                [*map(str, command), "--", *words.split()], env=env, stdout=log, stderr=log
            )
            try:
                self._attend(process, outcome, words)
            finally:
                process.kill()
                process.wait()
            log.seek(0)
            outcome.output = log.read()[-_OUTPUT_CHARACTERS:]
        if process.returncode and not outcome.error:
            lines = outcome.output.strip().splitlines() or [f"status {process.returncode}"]
            outcome.error = next(
                (line for line in lines[::-1] if "failed (" in line or "): " in line), lines[-1]
            )
        return outcome

    def _attend(self, process: "subprocess.Popen[bytes]", outcome: TrialResult, words: str) -> None:
        client, request = Client(outcome.folder), None
        while process.poll() is None:
            if time.monotonic() > self._deadline_s:
                outcome.error = f"the run had not ended after {_LIMIT_S:g} s"
                return
            time.sleep(0.1)
            with contextlib.suppress(RequestFailed, TimeoutError):
                if "waiting" in words and not request:
                    status = client.status(timeout=2)
                    is_measured = not status["gpus"] or any(g["consumers"] for g in status["gpus"])
                    if status["step"] >= _WAITS_FROM + 6 * (not is_measured):
                        outcome.gpus = status["gpus"]
                        request = client.replace(args=words.replace("waiting", "").split())
