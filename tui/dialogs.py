"""This module has the main screen's dialogs: a confirmation, the keys, `replace`, and an actor."""

import asyncio
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Label, Static, TabbedContent, TabPane

from tenure.supervisor.client import Client, RequestFailed
from tenure.supervisor.records.console import printable
from tenure.tui.changes import changes
from tenure.tui.text import ACCENT, BAD, FAINT, GOOD, line, plain

_MOST_CHARACTERS = 20_000


class Dialog(ModalScreen[bool]):
    """A `Dialog` is a box over the screen. Escape closes it, with the result False."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "close", "Close")]

    def action_close(self) -> None:
        self.dismiss(False)

    @staticmethod
    def frame(title: str, hint: str, classes: str = "") -> Vertical:
        """Returns the titled box for the contents. `hint` lists the keys on its lower edge."""
        box = Vertical(classes=f"dialog {classes}")
        box.border_title, box.border_subtitle = title, hint
        return box


class ConfirmDialog(Dialog):
    """This dialog asks a question of yes or no, and says what a yes would lead to."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "agree"), Binding("n", "close")]

    def __init__(self, question: str, consequence: str) -> None:
        super().__init__()
        self._question, self._consequence = question, consequence

    def compose(self) -> ComposeResult:
        with self.frame(self._question, "y yes · n no"):
            yield Static(plain(self._consequence))
            with Horizontal(classes="buttons"):
                yield Button("No", id="no", compact=True)
                yield Button("Yes", id="yes", variant="warning", compact=True)

    def action_agree(self) -> None:
        self.dismiss(True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class KeysDialog(Dialog):
    """This dialog lists each key with its meaning."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("question_mark", "close")]

    def __init__(self, keys: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self._keys = keys

    def compose(self) -> ComposeResult:
        with self.frame("Keys", "esc closes"):
            for key, meaning in self._keys:
                yield Static(line((f"{key:>7}  ", f"bold {ACCENT}"), meaning))


class ReplaceDialog(Dialog):
    """This dialog is the form for `tenure replace`.

    Below its fields it shows what has changed in the code. Once the form is sent, the same place
    shows the request's progress, and then its result or the traceback of its rollback.
    """

    def __init__(self, client: Client, status: Mapping[str, Any]) -> None:
        super().__init__()
        self._client, self._status = client, status
        self._arguments = printable(shlex.join(status.get("args", ())))

    def compose(self) -> ComposeResult:
        with self.frame(
            "Replace the code or its arguments?", "enter replaces · esc closes", "wide"
        ):
            yield Static(
                plain(
                    f"Goes on from the same step with {self._status['job']} as it is on disk now.",
                    FAINT,
                )
            )
            for name in ("ranks",) if self._status.get("is_script") else ("microbatch", "ranks"):
                with Horizontal(classes="field"):
                    yield Label(name)
                    value, nodes = self._status[name], self._status.get("nodes", 1)
                    if name == "ranks" and nodes > 1:
                        value = f"{value // nodes} a host"
                    now = f"{value or 'not split'} (unchanged)"
                    yield Input(placeholder=now, restrict=r"[0-9]{0,9}", id=name, compact=True)
            with Horizontal(classes="field"):
                yield Label("arguments")
                yield Input(self._arguments, id="arguments", compact=True, select_on_focus=False)
            with Horizontal(classes="buttons"):
                yield Button("Replace", variant="warning", compact=True)
            with VerticalScroll(id="outcome"):
                yield Static(changes(self._client.dir, self._status.get("code", "")), id="result")

    def on_input_submitted(self) -> None:
        self.query_one(Button).press()

    def on_button_pressed(self, event: Button.Pressed) -> None:
        event.button.disabled = True
        self._replace()

    @work
    async def _replace(self) -> None:
        result = self.query_one("#result", Static)
        fields = {field.id: field.value for field in self.query(Input)}
        arguments = fields.pop("arguments")
        sizes = {name: int(value) for name, value in fields.items() if value}
        microbatch, ranks = sizes.get("microbatch"), sizes.get("ranks")
        try:
            # Untouched arguments are not sent, since the status shows them with secrets masked.
            args = None if arguments == self._arguments else shlex.split(arguments)
            request = self._client.replace(args=args, microbatch=microbatch, ranks=ranks)
            async for update in request:
                result.update(plain(f"{update}…", FAINT))
            result.update(plain((await request)["message"], GOOD))
            self._arguments = arguments
        except ValueError as error:
            result.update(plain(f"The arguments cannot be read: {error}", BAD))
        except RequestFailed as error:
            result.update(plain(error.detail) + plain(f"Not replaced: {error}", BAD))
        self.query_one(Button).disabled = False
        self.query_one("#outcome").scroll_end(animate=False)


class ActorDialog(Dialog):
    """This dialog shows an actor's log, last traceback, cost reports and stack, in tabs."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "load", "Refresh")]

    def __init__(self, client: Client, actor: str, is_script: bool) -> None:
        super().__init__()
        self._hidden = {"actor", "detail"} | ({"samples_reused"} if is_script else set())
        self._client, self._actor = client, actor
        self._readers: dict[str, Callable[[], str]] = {
            "log": lambda: client.log(actor) or "It has printed nothing.",
            "traceback": self._traceback,
            "cost": self._cost,
            "stack": lambda: client.stack(actor).get(actor) or "It is not running.",
        }

    def compose(self) -> ComposeResult:
        with (
            self.frame(self._actor, "←→ tabs · enter refreshes · esc closes", "full"),
            TabbedContent(),
        ):
            for name in self._readers:
                with TabPane(name.capitalize(), id=name), VerticalScroll():
                    yield Static(id=f"{name}-text")

    def on_tabbed_content_tab_activated(self) -> None:
        self.action_load()

    @work(exclusive=True)
    async def action_load(self) -> None:
        """Fetches the text of the open tab, in a thread, since the client blocks."""
        name = self.query_one(TabbedContent).active
        try:
            text = await asyncio.to_thread(self._readers[name])
        except (RequestFailed, TimeoutError) as error:
            text = str(error)
        self.query_one(f"#{name}-text", Static).update(plain(text[-_MOST_CHARACTERS:]))
        if name == "log":
            self.query_one("#log VerticalScroll").scroll_end(animate=False)

    def _incarnations(self) -> list[dict[str, Any]]:
        return [c.to_json() for c in self._client.report().incarnations if c.actor == self._actor]

    def _traceback(self) -> str:
        """Describes the last failure. Only a live run remembers those of other than consumers."""
        ends = [
            cost for cost in self._incarnations() if cost["outcome"] == "failed" or cost["detail"]
        ]
        last: dict[str, Any] = {}
        if ends:
            last = ends[-1]
        elif self._client.live:
            last = self._client.last_exit(self._actor)
        if not last.get("cause"):
            return "It has not failed."
        return f"{last['cause']}\n\n{last['detail'] or ''}"

    def _cost(self) -> str:
        """Lists the reports of the actor's last ten incarnations, newest first."""
        reports = [
            "\n".join(
                f"{key:21}{_short(value)}"
                for key, value in cost.items()
                if value not in (None, [], {}) and key not in self._hidden
            )
            for cost in reversed(self._incarnations()[-10:])
        ]
        return "\n\n".join(reports) or "Only the processes that train have cost reports."


def _short(value: Any) -> str:
    """Formats a JSON value on one line."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {_short(item)}" for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return "; ".join(map(_short, value))
    return f"{value:.3f}" if isinstance(value, float) else str(value)
