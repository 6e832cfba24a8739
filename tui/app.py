"""This module has the dashboard's application and its main screen.

The dashboard is an ordinary client of the run, in a process of its own. It polls the status and
sends requests, so a dashboard that hangs or dies cannot harm the run.
"""

import asyncio
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, ClassVar

from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.screen import Screen
from textual.widgets import DataTable, Footer

from tenure.supervisor.client import Client, Request, RequestFailed
from tenure.supervisor.records.finding import known_runs
from tenure.tui import hosts, panels, slots
from tenure.tui.closeup import CloseUp
from tenure.tui.curves import Curves
from tenure.tui.dialogs import ActorDialog, ConfirmDialog, KeysDialog, ReplaceDialog
from tenure.tui.text import FAINT, line, plain
from tenure.tui.widgets import ActorTable, Lines, entitle

_POLL_S = 1.0
_POLLS_PER_PLOT = 5  # Plots cost more to draw than all the rest, so they are drawn less often.
_ANSWER_S = 3.0
# Textual gives the screen one of these classes by the terminal's size, for `dashboard.tcss`.
_WIDTHS = [(0, "-narrow"), (150, "-wide")]
_HEIGHTS = [(0, "-short"), (36, "-tall")]
_RUN_ACTIONS = ("replace", "workers", "pause", "checkpoint", "restart", "stop")
"""These actions change the run, so `--readonly` takes them away."""


class Overview(Screen[None]):
    """The `Overview` is the main screen. It polls the run, and holds what the panels draw.

    Textual calls `action_NAME` for the key that `BINDINGS` ties to that name.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "replace", "replace", tooltip="Replace the consumers with the code on disk"),
        Binding(
            "plus,equals_sign",
            "workers(1)",
            "workers",
            key_display="+/-",
            tooltip="One worker more or fewer",
        ),
        Binding("minus", "workers(-1)", show=False),
        Binding("p", "pause", "pause", tooltip="Pause or resume"),
        Binding("c", "checkpoint", "save", tooltip="Write a checkpoint"),
        Binding("k", "restart", "kill", tooltip="Kill the selected actor, which restarts"),
        Binding("s", "stop", "stop", tooltip="Checkpoint, and end the run"),
        Binding("f", "close_up", "curve", tooltip="Full screen: zoom, a step's samples, a rewind"),
        Binding("g", "next_curve", show=False, tooltip="Show the next curve"),
        Binding("l", "log", show=False, tooltip="Switch the log scale on or off"),
        Binding("n", "next_run", show=False, tooltip="Go to your next live run"),
        Binding("question_mark", "keys", "keys", key_display="?", tooltip="This list"),
        Binding("q", "app.quit", "leave", tooltip="Leave; the run goes on (Ctrl-C too)"),
    ]

    def __init__(self, client: Client, readonly: bool) -> None:
        super().__init__()
        self.status: dict[str, Any] = {}
        self.client = client
        self._readonly = readonly
        self._history: dict[str, Any] = {}
        self._memory: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=200))
        self._notice = "connecting…"
        self._wake = asyncio.Event()
        """Setting this ends the wait between two polls, to show a request's effect at once.
        """

    def compose(self) -> ComposeResult:
        yield Lines(self._draw_header, "header")
        yield Lines(self._draw_hosts, "hosts")
        yield Lines(self._draw_slots, "slots", "Slots")
        with Grid():
            yield ActorTable()
            yield Lines(self._draw_leases, "leases")
            yield Lines(self._draw_memory, "memory", "Memory")
        yield Curves()
        yield Lines(self._draw_events, "events", "Events")
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._poll()

    @work(exclusive=True, group="polls")
    async def _poll(self) -> None:
        """Fetches the status and redraws, for as long as the screen is open.

        The client blocks, so it is called in a thread. While the run does not answer, the last
        status stays on the screen under a notice.
        """
        polls = 0
        while True:
            before = self.status
            curves = polls % _POLLS_PER_PLOT == 0
            try:
                self.status = await asyncio.to_thread(self.client.status, _ANSWER_S)
                if any(before.get(key) != self.status[key] for key in ("state", "generation")):
                    curves = True
                if curves:
                    self._history = await asyncio.to_thread(self.client.history, _ANSWER_S)
                self._notice = ""
                self._note_memory()
            except (RequestFailed, TimeoutError) as error:
                self._notice = f"{error}; reconnecting…"
            if any(before.get(key) != self.status.get(key) for key in ("live", "is_script")):
                self.refresh_bindings()
            self._show(curves)
            polls = 0 if self._wake.is_set() else polls + 1
            self._wake.clear()
            waking = asyncio.ensure_future(self._wake.wait())
            await asyncio.wait([waking], timeout=_POLL_S)
            waking.cancel()

    def _note_memory(self) -> None:
        """Adds the present readings to the memory panel's sparklines."""
        if self.status["live"]:
            for gpu in self.status["gpus"]:
                self._memory[gpu["uuid"]].append(gpu["used_bytes"] or 0)
            for actor in self.status["actors"]:
                if actor["role"] == "consumer":
                    self._memory[actor["name"]].append(actor["memory_bytes"] or 0)

    def _show(self, curves: bool) -> None:
        """Redraws the panels from the present status, and the plots too if `curves` is set."""
        self.set_class(bool(self.status.get("is_script")), "-script")
        self._fit_hosts()
        self._fit_slots()
        for panel in self.query(Lines).exclude("Plot"):
            panel.redraw()
        if self.status:
            count = len(self.status["leases"])
            title = line(f"Leases {count}", ("  IDs ×readers age", FAINT))
            entitle(self.query_one("#leases"), title)
            self.query_one(ActorTable).show(self.status)
            if curves:
                self.query_one(Curves).show(self.status, self._history)

    def _draw_header(self, width: int, rows: int) -> list[Text]:
        if not self.status:
            return [line(plain(self._notice, FAINT))]
        speeds = self._history.get(panels.speed_key(self.status), ())
        return panels.header(self.status, speeds, width, self._notice)

    def _fit_hosts(self) -> None:
        """Gives the hosts panel a row for each host, up to a limit, and hides it if it has none."""
        panel = self.query_one("#hosts")
        count = len(self.status.get("hosts", ()))
        panel.display = bool(count)
        if count:
            entitle(panel, hosts.title(self.status))
            panel.styles.height = min(count, 8 if self.has_class("-tall") else 3)

    def _fit_slots(self) -> None:
        """Gives the slots panel the rows for its map, its legend and, for a stream, its lanes."""
        panel = self.query_one("#slots")
        cells = self.status.get("slots", {}).get("total", 0) + slots.MARKER_CELLS
        map_rows = min(
            math.ceil(cells / max(panel.size.width, 1)), 3 if self.has_class("-tall") else 1
        )
        panel.styles.height = map_rows + (2 if self.status.get("lanes") else 1)

    def _draw_hosts(self, width: int, rows: int) -> list[Text]:
        return hosts.lines(self.status["hosts"], width, rows) if self.status.get("hosts") else []

    def _draw_slots(self, width: int, rows: int) -> list[Text]:
        if not (ring := self.status.get("slots")):
            return []
        below = [slots.legend(ring, width), *slots.lanes(self.status)]
        rows = max(rows - len(below), 1)
        group = slots.slots_per_cell(ring, width, rows)
        entitle(self.query_one("#slots"), slots.slots_title(ring, group))
        lines = slots.slot_map(ring, width, rows)
        padding = [Text()] * (rows - len(lines))
        return lines + padding + below

    def _draw_leases(self, width: int, rows: int) -> list[Text]:
        return panels.leases(self.status, width, rows) if self.status else []

    def _draw_memory(self, width: int, rows: int) -> list[Text]:
        return panels.memory(self.status, self._memory, width, rows) if self.status else []

    def _draw_events(self, width: int, rows: int) -> list[Text]:
        return panels.events(self.status, width, rows) if self.status else []

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """Tells Textual whether a key works (True), is greyed out (None) or is hidden (False)."""
        if action not in _RUN_ACTIONS:
            return True
        if self._readonly or (action == "workers" and self.status.get("is_script")):
            return False
        has_begun = "workers" in self.status
        return True if self.status.get("live") and has_begun else None

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        self.app.push_screen(ActorDialog(self.client, str(event.row_key.value)))

    def action_keys(self) -> None:
        keys = [("↑ ↓", "Select an actor"), ("enter", "Its log, traceback, cost report and stack")]
        for binding in self.BINDINGS:
            if not (isinstance(binding, Binding) and binding.tooltip):
                continue
            if self.check_action(binding.action.partition("(")[0], ()) is not False:
                keys.append((binding.key_display or binding.key, binding.tooltip))
        self.app.push_screen(KeysDialog(keys))

    def action_next_curve(self) -> None:
        self.query_one(Curves).first += 1
        self._show(curves=True)

    def action_log(self) -> None:
        curves = self.query_one(Curves)
        curves.is_log = not curves.is_log
        self._show(curves=True)

    def action_close_up(self) -> None:
        curves = self.query_one(Curves)
        close_up = CloseUp(
            self.client,
            lambda: self._history,
            first=curves.first,
            is_log=curves.is_log,
            readonly=self._readonly,
            has_samples=not self.status.get("is_script"),
        )
        self.app.push_screen(close_up)

    @work(exclusive=True, group="switches")
    async def action_next_run(self) -> None:
        """Switches to the next live run in the order of their paths, and wraps round at the end."""
        live = await asyncio.to_thread(lambda: [run for run in known_runs() if run.is_live()])
        others = [run for run in live if run.path != self.client.dir]
        if not others:
            return self.notify("No other run is live.", timeout=3)
        self.client = Client(min(others, key=lambda run: (run.path < self.client.dir, run.path)))
        self.status, self._history, self._notice = {}, {}, "connecting…"
        self._memory.clear()
        self.notify(plain(self.client.dir).plain, markup=False, timeout=3)
        self._poll()

    def action_replace(self) -> None:
        self.app.push_screen(ReplaceDialog(self.client, self.status), lambda _: self._wake.set())

    def action_workers(self, change: int) -> None:
        count = max(self.status["workers"] + change, 0)
        if count:
            self.status["workers"] = count  # Presses that come before the next poll add up.
            self._send(lambda: self.client.workers(count))
        else:
            consequence = "Training waits once the loaded samples are used."
            self._ask("Park the last worker?", consequence, lambda: self.client.workers(0))

    def action_pause(self) -> None:
        if self.status["state"] in ("paused", "held"):
            self._send(self.client.resume)
        else:
            consequence = "The consumers exit and free their GPUs. Samples and state stay."
            self._ask("Pause the run?", consequence, self.client.pause)

    def action_checkpoint(self) -> None:
        self._send(self.client.checkpoint)

    def action_restart(self) -> None:
        if actor := self.query_one(ActorTable).selected:
            consequence = "It is killed, and the run recovers as it would from a crash."
            self._ask(f"Restart {actor}?", consequence, lambda: self.client.restart(actor))

    def action_stop(self) -> None:
        consequence = "It writes a checkpoint and ends. The same command continues it."
        self._ask("Stop the run?", consequence, self.client.stop)

    def _ask(self, question: str, consequence: str, request: Callable[[], Request]) -> None:
        """Sends the request if the user confirms it."""

        def on_answer(agreed: bool | None) -> None:
            if agreed:
                self._send(request)

        self.app.push_screen(ConfirmDialog(question, consequence), on_answer)

    @work(group="requests")
    async def _send(self, request: Callable[[], Request]) -> None:
        """Sends the request, waits for it in the background, and shows its outcome."""
        try:
            self.notify(plain((await request())["message"]).plain, markup=False, timeout=3)
        except RequestFailed as error:
            self.notify(plain(error).plain, severity="error", markup=False)
        self._wake.set()


class Dashboard(App[None]):
    """The `Dashboard` is the Textual application. It sets the theme and opens the `Overview`."""

    CSS_PATH = "dashboard.tcss"
    TITLE = "tenure"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = _WIDTHS
    VERTICAL_BREAKPOINTS = _HEIGHTS
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False, priority=True)]

    def __init__(self, client: Client, readonly: bool = False) -> None:
        # Without the terminal's own colours, Textual would answer NO_COLOR with shades of grey.
        super().__init__(ansi_color="NO_COLOR" in os.environ)
        self.overview = Overview(client, readonly)

    def on_mount(self) -> None:
        self.theme = "tokyo-night"
        self.push_screen(self.overview)
