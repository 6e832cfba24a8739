"""The dialogs for a past step. Each runs the command of its name, which suits an ended run too."""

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
from tenure.tui.screens import Dialog
from tenure.tui.text import BAD, FAINT, plain

_MOST_BYTES = 40_000


async def _command(client: Client, *words: str) -> Text:
    """Its output. It goes on if the dashboard is left."""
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
        (shown := errors if process.returncode else output).seek(0)
        text = shown.read(_MOST_BYTES).decode(errors="replace").rstrip()
    return plain(text, BAD if process.returncode else "")


class Samples(Dialog):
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
                yield Button("RewindDialog", variant="warning", compact=True)
            with VerticalScroll(id="outcome"):
                yield Static(id="result")

    def on_input_submitted(self) -> None:
        self.query_one(Button).press()

    @work
    async def on_button_pressed(self, event: Button.Pressed) -> None:
        event.button.disabled, result = True, self.query_one("#result", Static)
        step, skips = (field.value for field in self.query(Input))
        result.update(plain("rewinding…", FAINT))
        result.update(
            await _command(
                self._client, "rewind", step, *(f"--skip={each}" for each in skips.split())
            )
        )
        event.button.disabled = False
        self.query_one("#outcome").scroll_end(animate=False)
