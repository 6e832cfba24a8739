"""This module has the close-up's two dialogs: a step's samples, and a rewind.

Each runs the `tenure` command of that name in a child process. So it works for a run that has ended
too, and the job's code is never imported into the dashboard.
"""

import asyncio
import subprocess
import sys
import tempfile

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Button, Input, Label, Static

from tenure.supervisor.client import Client
from tenure.tui.dialogs import Dialog
from tenure.tui.text import BAD, FAINT, plain

_MOST_BYTES = 40_000


async def _command(client: Client, *words: str) -> Text:
    """Runs a `tenure` command on the client's run, and returns its output or its errors.

    The command has a session of its own, so it goes on if the user leaves the dashboard.
    """
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tenure", *words, "--run-dir", str(client.dir)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        while process.poll() is None:
            await asyncio.sleep(0.1)
        shown = errors if process.returncode else output
        shown.seek(0)
        text = shown.read(_MOST_BYTES).decode(errors="replace").rstrip()
    return plain(text, BAD if process.returncode else "")


class SamplesDialog(Dialog):
    """This dialog lists the samples of one step, as `tenure samples` prints them."""

    def __init__(self, client: Client, step: int) -> None:
        super().__init__()
        self._client, self._step = client, step

    def compose(self) -> ComposeResult:
        with self.frame(f"The samples of step {self._step:,}", "esc closes", "full"):
            yield Static(
                plain(f"tenure samples {self._step} --save FILE writes the batch.\n", FAINT)
            )
            with VerticalScroll():
                yield Static(plain("importing the job…", FAINT), id="result")

    @work
    async def on_mount(self) -> None:
        self.query_one("#result", Static).update(
            await _command(self._client, "samples", str(self._step))
        )


class RewindDialog(Dialog):
    """This dialog offers to rewind to just before a step, and then to skip that step."""

    def __init__(self, client: Client, step: int) -> None:
        super().__init__()
        self._client, self._step = client, step

    def compose(self) -> ComposeResult:
        with self.frame("Rewind the run?", "enter rewinds · esc closes", "wide"):
            yield Static(
                plain("Later checkpoints and metrics are set aside, and not deleted.", FAINT)
            )
            fields = (
                ("to the end of", self._step - 1, r"[0-9]*"),
                ("then skip", self._step, r"[0-9 -]*"),
            )
            for label, value, allowed in fields:
                with Horizontal(classes="field"):
                    yield Label(label)
                    yield Input(str(value), restrict=allowed, compact=True)
            with Horizontal(classes="buttons"):
                yield Button("Rewind", variant="warning", compact=True)
            with VerticalScroll(id="outcome"):
                yield Static(id="result")

    def on_input_submitted(self) -> None:
        self.query_one(Button).press()

    @work
    async def on_button_pressed(self, event: Button.Pressed) -> None:
        event.button.disabled = True
        result = self.query_one("#result", Static)
        step, skips = (field.value for field in self.query(Input))
        result.update(plain("rewinding…", FAINT))
        flags = [f"--skip={each}" for each in skips.split()]
        result.update(await _command(self._client, "rewind", step, *flags))
        event.button.disabled = False
        self.query_one("#outcome").scroll_end(animate=False)
