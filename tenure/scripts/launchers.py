"""This module decides which launcher `tenure run` stands in for, and with how many ranks.

It runs in the command's process, and does not import torch. `launching` then does the launcher's
work in each rank.
"""

import enum
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import attrs

from tenure.job.errors import JobError

_USES_ACCELERATE = re.compile(
    r"^\s*(from|import)\s+(accelerate|trl)\b"
    r"|^\s*from\s+transformers\s+import\s+(\([^)]*|.*)Trainer\b|\btransformers\.\w*Trainer\b",
    re.MULTILINE,
)
_STARTS_ITS_OWN_RANKS = re.compile(r"\b(notebook_launcher|spawn)\(")


class Launcher(enum.StrEnum):
    """What would have started the ranks if Tenure had not."""

    PYTHON = "python"
    """There is one rank, which is told nothing about ranks."""
    TORCHRUN = "torchrun"
    """Each rank runs the script, and finds its place in the environment."""
    SCRIPT = "script"
    """The first rank runs the script, which starts the others, as with `mp.spawn`."""


@attrs.frozen
class LauncherChoice:
    """How a script's ranks are started."""

    launcher: Launcher
    ranks: int
    """The number of ranks on each host."""
    variables: dict[str, str] = attrs.Factory(dict)
    """What the launcher adds to every rank's environment."""
    note: str = ""
    """What the user should be told about the choice, if anything."""


def choose(source: str, ranks: int | None, config: Path | None) -> LauncherChoice:
    """Returns the launch for a script with this text, `--ranks` and `--accelerate-config`.

    Without the last, a script that uses Accelerate gets the file that `accelerate config` has
    written, if there is one. An empty file stands for no configuration.
    """
    if config is None and _USES_ACCELERATE.search(source):
        is_wanted = not _STARTS_ITS_OWN_RANKS.search(source)
        config = path if is_wanted and (path := _default_config()).is_file() else None
    if config is not None and _read(config).strip():
        return _as_accelerate_would(config, ranks)
    if ranks is None:
        return LauncherChoice(Launcher.PYTHON, 1)
    return LauncherChoice(Launcher.TORCHRUN, ranks, _threads_as_torchrun_would(ranks))


def _threads_as_torchrun_would(ranks: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": "1"} if ranks > 1 and "OMP_NUM_THREADS" not in os.environ else {}


def _default_config() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", os.path.join(caches, "huggingface"))
    return Path(home, "accelerate", "default_config.yaml").expanduser()


def _read(config: Path) -> bytes:
    try:
        return config.read_bytes()
    except OSError as error:
        raise JobError(f"cannot read the configuration {config}: {error.strerror}") from None


def _as_accelerate_would(config: Path, ranks: int | None) -> LauncherChoice:
    """Asks Accelerate, in a process of its own since it imports torch and may touch the GPUs."""
    reader = Path(__file__).with_name("accelerate_config.py")
    command = [sys.executable, "-P", str(reader), str(config), str(ranks or "")]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise JobError(
            f"cannot launch with the configuration {config}: {reason}. To use none, add "
            "--accelerate-config /dev/null"
        )
    answer = json.loads(done.stdout.splitlines()[-1])
    count: int = answer["ranks"]
    return LauncherChoice(
        Launcher.TORCHRUN if answer["is_distributed"] else Launcher.PYTHON,
        count,
        _threads_as_torchrun_would(count) | answer["variables"],
        note=f"using Accelerate's configuration {config}",
    )
