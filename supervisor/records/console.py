"""This module prints what `tenure start` shows: its own lines, rank 0's output, and the progress.

It also has the small formatters that the commands and the dashboard share.
"""

import contextlib
import datetime
import math
import os
import re
import time
from collections.abc import Mapping
from typing import Any

import rich.console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tenure.actors.runtime.startup import flush_output
from tenure.supervisor.records.outlet import Outlet, OutletFile

_PLAIN_LINE_S = 5.0
_MOST_NUMBERS = 6
# These are control characters but for tab and newline, marks that reorder text, and surrogates.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replaces the characters that a terminal would act on, in text from the user's code."""
    return _CONTROL.sub(lambda match: "␛" if match[0] == "\x1b" else "�", text.replace("\r", ""))


def numbers(logged: Mapping[str, float | None]) -> list[str]:
    """Formats each logged number with its name, such as `loss 0.1234`."""
    return [
        f"{printable(' '.join(name.splitlines()))} {number(value)}"
        for name, value in logged.items()
    ]


def duration(seconds: float | None) -> str:
    """Formats a time as `H:MM:SS`, or as dashes if it is unknown."""
    if seconds is None:
        return "-:--:--"
    return str(datetime.timedelta(seconds=round(min(seconds, 1e9))))


def number(value: float | None) -> str:
    """Formats a logged number. None stands for one that was not finite, which JSON cannot hold."""
    if value is None:
        return "nan"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


class Console:
    """The `Console` is the supervisor's standard output and error.

    On a terminal it keeps a progress bar below all other output. Elsewhere it prints the progress
    as a plain line every few seconds. Whatever the terminal or the reader of a pipe does must not
    harm the run, so no method raises, and the writing is left to the thread of an `Outlet`.

    An `inline` job prints from this same process. There is then no bar, and each write is waited
    for so that the lines keep their order. Output stops for good after `most_bytes`.
    """

    def __init__(self, inline: bool = False, most_bytes: int | None = None) -> None:
        self._inline = inline
        self._allowed_bytes = math.inf if most_bytes is None else most_bytes
        output = Outlet()
        # If both descriptors lead to one place, one outlet serves them, to keep their order.
        is_shared = os.path.samestat(os.fstat(1), os.fstat(2))
        self._outlets = {1: output, 2: output if is_shared else Outlet()}
        file: Any = OutletFile(output)
        self._rich = rich.console.Console(file=file, highlight=False, markup=False, soft_wrap=True)
        self._has_bar = not inline and os.isatty(1) and not self._rich.is_dumb_terminal
        self._live: Live | None = None
        self._line = self._printed = ""
        self._printed_s = time.monotonic()

    def say(self, text: str, style: str = "", error: bool = False) -> None:
        """Prints a line of Tenure's own, after `tenure: `. With `error`, it goes to
        standard error.
        """
        text = printable(text)
        if self._has_bar and (not error or os.isatty(2)):
            self._print(Text.assemble(("tenure: ", "dim"), (text, style)))
        else:
            self.echo(f"tenure: {text}\n".encode(errors="replace"), error)

    def echo(self, lines: bytes, error: bool) -> None:
        """Prints whole lines as they are, such as the job's own output."""
        fd = 2 if error else 1
        if self._allowed_bytes < 0:
            return
        self._allowed_bytes -= len(lines)
        if self._live and os.isatty(fd):
            # A line that redraws itself would garble our bar, so only its last state is shown.
            shown = (line.rpartition(b"\r")[2] for line in lines.rstrip(b"\r\n").split(b"\n"))
            self._print(Text.from_ansi(b"\n".join(shown).decode(errors="replace")))
        elif self._inline:
            flush_output()
            self._outlets[fd].write(fd, lines)
            self._outlets[fd].drain()
        else:
            self._outlets[fd].write(fd, lines)

    def progress(
        self,
        step: int,
        total: int | None,
        rate: str,
        left_s: float | None,
        logged: Mapping[str, float | None],
        note: str = "",
    ) -> None:
        """Shows the training's progress. A `note` takes the place of the time that is left."""
        if not (step or self._has_bar):  # A plain line would have nothing to tell yet.
            return
        parts = [f"step {step}" if total is None else f"step {step}/{total}"]
        if rate:
            parts.append(rate)
        if note:
            parts.append(note)
        elif total is not None:
            parts.append(f"{duration(left_s)} left")
        parts += numbers(logged)[:_MOST_NUMBERS]
        self.bar(step, total, "  ".join(parts))

    def bar(self, done: int, total: int | None, line: str) -> None:
        """Shows any kind of progress, as a bar with `line` beside it."""
        if line == self._line:
            return
        self._line = line
        if self._has_bar:
            row = Table.grid(padding=(0, 1))
            row.add_column(min_width=20)
            row.add_column(
                no_wrap=True, overflow="ellipsis", max_width=max(self._rich.width - 21, 1)
            )
            row.add_row(
                ProgressBar(None if total is None else max(total, 1), done, width=20), Text(line)
            )
            self._draw(row)
        elif time.monotonic() - self._printed_s > _PLAIN_LINE_S:
            self._print_plain()

    def close(self) -> None:
        """Ends the progress, and waits for the output for as long as its reader keeps reading."""
        self.end_progress()
        for outlet in set(self._outlets.values()):
            outlet.drain()

    def end_progress(self) -> None:
        """Leaves the last progress on the screen, so that later lines come below it."""
        if self._live:
            with contextlib.suppress(OSError, ValueError):
                self._live.stop()
            self._live = None
        elif not self._has_bar:
            self._print_plain()

    def _print_plain(self) -> None:
        if self._line != self._printed:
            self._printed, self._printed_s = self._line, time.monotonic()
            self.echo(f"{self._line}\n".encode(errors="replace"), error=False)

    def _print(self, text: Text) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._rich.print(text)

    def _draw(self, row: Table) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._live is None:
                self._live = Live(
                    console=self._rich,
                    auto_refresh=False,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
                self._rich.show_cursor()  # Rich hides it, and after a kill it would stay hidden.
            self._live.update(row, refresh=True)
