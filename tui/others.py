"""This module has the dialog in which the user chooses the other runs whose curves are shown."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import OptionList

from tenure.supervisor.records.finding import known_runs
from tenure.tui.choice import run_labels
from tenure.tui.dialogs import Dialog
from tenure.tui.text import line, plain


def runs_beside(folder: Path) -> list[Path]:
    """Returns the other runs that `tenure list` shows, and those in the same folder as this one."""
    siblings = {
        status.parent
        for status in folder.parent.glob("*/status.json")
        if status.with_name("lock").exists()
    }
    return sorted(({run.path for run in known_runs()} | siblings) - {folder})


class OthersDialog(ModalScreen[list[Path]]):
    """This dialog lists runs, each with a box to tick. Its result is those that are ticked."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "tick"),
        Binding("escape,q,o", "close"),
    ]

    def __init__(self, runs: Sequence[Path], chosen: Sequence[Path]) -> None:
        super().__init__()
        self._runs, self._labels, self._chosen = runs, run_labels(runs), list(chosen)
        self._has_ticked = False

    def compose(self) -> ComposeResult:
        with Dialog.frame("Compare with which runs?", "space ticks · enter shows"):
            yield OptionList(*map(self._prompt, range(len(self._runs))), compact=True)

    def action_tick(self) -> None:
        options = self.query_one(OptionList)
        if (at := options.highlighted) is not None:
            run, self._has_ticked = self._runs[at], True
            if run in self._chosen:
                self._chosen.remove(run)
            else:
                self._chosen.append(run)
            options.replace_option_prompt_at_index(at, self._prompt(at))

    def on_option_list_option_selected(self) -> None:
        if not self._has_ticked:  # Enter alone means the run under the cursor.
            self.action_tick()
        self.action_close()

    def action_close(self) -> None:
        self.dismiss(self._chosen)

    def _prompt(self, at: int) -> Text:
        # Textual's own check boxes differ only in colour, which not every terminal has.
        return line("[x] " if self._runs[at] in self._chosen else "[ ] ", plain(self._labels[at]))
