"""This module writes the run's journal: its events in `events.jsonl`, and each actor's log.

A full disk must not end a run, so a write that fails is dropped. Every file has a limit on its
size, beyond which it is rotated.
"""

import contextlib
import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tenure.actors.runtime.child import Sink
from tenure.actors.template.code import ModuleSource
from tenure.job.notice import Notice
from tenure.supervisor.records.console import Console, printable
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.masking import Masker, is_private

_LOG_BYTES = 8 << 20
_EVENTS_BYTES = 64 << 20
_LINE_BYTES = 1 << 20
# A bar that redraws itself after a carriage return never ends its line, so it is echoed sooner.
_REDRAWN_BYTES = 1 << 13
_RECENT = 40
_TROUBLES = ("failure", "rolled_back", "worker_restarted", "host_lost", "fell_back", "unsaved")
_MOST_HELD = 4096
# Tenure sets this option itself, so torch's advice against it is not echoed to the user.
_NOISE = b"find_unused_parameters=True was specified in DDP constructor"


def append(path: Path, data: bytes, most_bytes: int | None = None, is_secret: bool = False) -> bool:
    """Appends all of the data or, as on a full disk, none of it. Returns whether it did.

    A file that outgrows `most_bytes` is renamed to `NAME.1`, in place of any older one. With
    `is_secret`, only the owner may read the file.
    """
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        if is_secret:
            os.fchmod(file.fileno(), 0o600)
        size_bytes = file.tell()
        if file.write(data) < len(data):
            file.truncate(size_bytes)
            return False
        if most_bytes and file.tell() > most_bytes:
            path.replace(path.with_name(f"{path.name}.1"))
        return True
    return False


class Journal:
    """The `Journal` records what happens in a run, and shows some of it on the console.

    `record` only writes an event, while `say`, `notice` and `warn` also print it. A warning means
    that something is wrong, so a correct job gets none. Secrets are masked in events. The actors'
    logs are the job's own output and are left as they are, so once the run knows of a secret, only
    their owner may read them.

    Under `--fresh` the folder's files belong to the earlier run until they have been set aside. So
    a journal that begins `held` keeps its writes in memory until `release`.
    """

    def __init__(self, folder: RunFolder, console: Console, held: bool = False) -> None:
        self.console = console
        self.recent: deque[dict[str, Any]] = deque(maxlen=_RECENT)
        """The latest events, in short, for the status."""
        self.troubles: deque[dict[str, Any]] = deque(maxlen=4)
        """The latest failures, which no number of routine events pushes out."""
        self.on_event: Callable[[dict[str, Any]], None] = lambda event: None
        """This is called with every event, after masking."""
        self.masker = Masker()
        self._folder = folder
        self._shown: deque[str] = deque(maxlen=64)
        self._held: deque[tuple[Path, bytes, int]] | None = deque(maxlen=_MOST_HELD)
        if not held:
            self.release()

    def release(self) -> None:
        """Writes out what was held back, and writes at once from then on."""
        with self._folder.writing():
            self._folder.logs.mkdir(exist_ok=True)
        held, self._held = self._held, None
        for entry in held or ():
            self._append(*entry)

    def learn_secrets(self, args: Iterable[str], sources: Iterable[ModuleSource] = ()) -> None:
        """Learns the secrets in a job's arguments and private source files, in order
        to mask them.
        """
        was_guarding = bool(self.masker)
        self.masker.add_arguments(tuple(args))
        for source in sources:
            with contextlib.suppress(OSError):
                if is_private(source.path):
                    self.masker.add_source(source.path, source.text)
        if self.masker and not was_guarding:
            for path in self._folder.logs.glob("*"):
                with contextlib.suppress(OSError):
                    path.chmod(0o600)

    def record(self, event: str, message: str, **fields: Any) -> None:
        """Writes an event of this kind. `fields` become further keys of its JSON."""
        message, fields = self.masker.mask(message), self.masker.mask(fields)
        head = {"time": round(time.time(), 3), "event": event, "message": message}
        self.recent.append({**head, "message": message[:600]})
        if event in _TROUBLES:
            self.troubles.append(self.recent[-1])
        self._append(self._folder.events, json.dumps(head | fields).encode() + b"\n", _EVENTS_BYTES)
        self.on_event(head | fields)

    def say(self, event: str, message: str, style: str = "", **fields: Any) -> None:
        """Writes an event, and prints its message."""
        self.record(event, message, **fields)
        self.console.say(self.masker.mask(message), style)

    def notice(self, message: str) -> None:
        """Tells of something that is no fault but may cost time, unless it was told recently."""
        if self._is_new(message):
            self.say("notice", message)

    def warn(self, message: str, **fields: Any) -> None:
        """Writes a `warning` event, and prints it to standard error."""
        self.record("warning", message, **fields)
        self.console.say(f"warning: {self.masker.mask(message)}", "yellow", error=True)

    def warn_once(self, message: str) -> None:
        """Warns, unless the same warning was given recently. A `Notice` is told calmly."""
        if isinstance(message, Notice):
            self.notice(message)
        elif self._is_new(message):
            self.warn(message)

    def show(self, detail: str) -> None:
        """Prints a traceback or a stack."""
        if detail:
            self.console.echo(
                f"{printable(detail.rstrip())}\n".encode(errors="replace"), error=True
            )

    def show_once(self, detail: str) -> None:
        """Prints a traceback or a stack, unless the same one was printed recently."""
        if detail and self._is_new(detail):
            self.show(detail)

    def note(self, actor: str, text: str) -> None:
        """Adds a line of the supervisor's to an actor's log."""
        self._log(actor, f"{text.rstrip()}\n".encode(errors="replace"))

    def sinks(self, actor: str, echo: bool = False) -> tuple[Sink, ...]:
        """Returns the functions that take an actor's output and write it to its log.

        With `echo` there are two, for standard output and error, and they also print the output.
        """
        if not echo:
            return (lambda data: self._log(actor, data),)
        return self._echoing(actor, error=False), self._echoing(actor, error=True)

    def _append(self, path: Path, data: bytes, most_bytes: int) -> None:
        if self._held is None:
            is_secret = bool(self.masker) and path != self._folder.events
            append(path, data, most_bytes, is_secret)
        else:
            self._held.append((path, data, most_bytes))

    def _is_new(self, text: str) -> bool:
        new = text not in self._shown
        if new:
            self._shown.append(text)
        return new

    def _log(self, actor: str, data: bytes) -> None:
        if data:
            self._append(self._folder.logs / f"{actor}.log", data, _LOG_BYTES)

    def _echoing(self, actor: str, error: bool) -> Sink:
        """Returns a sink that logs output at once, and prints it in whole lines.

        Printing half a line would mix it with the supervisor's own. A line is ended by force when
        it grows too long, or when empty data says that the output has closed.
        """
        pending = bytearray()

        def sink(data: bytes) -> None:
            self._log(actor, data)
            pending.extend(data)
            unended = pending[pending.rfind(b"\n") + 1 :]
            most_bytes = _REDRAWN_BYTES if b"\r" in unended else _LINE_BYTES
            if unended and (not data or len(unended) > most_bytes):
                pending.extend(b"\n")
            end = pending.rfind(b"\n") + 1
            lines = bytes(pending[:end]).splitlines(keepends=True)
            del pending[:end]
            if wanted := b"".join(line for line in lines if _NOISE not in line):
                self.console.echo(wanted, error)

        return sink
