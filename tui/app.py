"""This module has the dashboard's application and its main screen.

The dashboard is an ordinary client of the run, in a process of its own. It polls the status and
sends requests, so a dashboard that hangs or dies cannot harm the run.
"""

import asyncio
import contextlib
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.screen import Screen
from textual.widgets import DataTable, Footer

from tenure.job.errors import JobError
from tenure.supervisor.client import Client, Request, RequestFailed
from tenure.supervisor.records.finding import known_runs
from tenure.supervisor.records.folder import RunFolder
from tenure.tui import hosts, panels, slots, summary
from tenure.tui.choice import History, run_labels
from tenure.tui.closeup import CloseUp
from tenure.tui.curves import Curves
from tenure.tui.dialogs import ActorDialog, ConfirmDialog, KeysDialog, ReplaceDialog
from tenure.tui.others import OthersDialog, runs_beside
from tenure.tui.text import FAINT, line, plain
from tenure.tui.widgets import ActorTable, Lines, entitle

_POLL_S = 1.0
_POLLS_PER_PLOT = 5  # Plots cost more to draw than all the rest, so they are drawn less often.
_ANSWER_S = 3.0
_DETAILS_STAY_S = 10.0  # The details outlast their cause by this long, so that they do not flicker.
# Textual gives the screen one of these classes by the terminal's size, for `dashboard.tcss`.
_WIDTHS = [(0, "-narrow"), (150, "-wide")]
_HEIGHTS = [(0, "-short"), (36, "-tall")]
_RUN_ACTIONS = ("replace", "workers", "pause", "checkpoint", "restart", "stop")
"""These actions change the run, so `--readonly` takes them away."""


class Overview(Screen[None]):
    """The `Overview` is the main screen. It polls the run, and holds what the panels draw.

    Textual calls `action_NAME` for the key that `BINDINGS` ties to that name.
    """

    AUTO_FOCUS = ""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "replace", "replace", tooltip="Go on with the code on disk, or new arguments"),
        Binding("p", "pause", "pause", tooltip="Pause or resume"),
        Binding("c", "checkpoint", "save", tooltip="Write a checkpoint"),
        Binding("s", "stop", "stop", tooltip="Write a checkpoint, and end the run"),
        Binding(
            "plus,equals_sign",
            "workers(1)",
            show=False,
            key_display="+/-",
            tooltip="One data worker more or fewer",
        ),
        Binding("minus", "workers(-1)", show=False),
        Binding("o", "others", "compare", tooltip="Draw other runs' curves over this one's"),
        Binding("f", "close_up", "zoom", tooltip="Zoom into a curve, and rewind from there"),
        Binding("g", "next_curve", show=False, tooltip="Show the next curve"),
        Binding("l", "log", show=False, tooltip="Switch the log scale on or off"),
        Binding("d", "details", "details", tooltip="Show or hide the processes and their memory"),
        Binding("up,down", "select", show=False, key_display="↑ ↓", tooltip="Select a process"),
        Binding("enter", "select", show=False, tooltip="Show its log, traceback, costs and stack"),
        Binding("k", "restart", show=False, tooltip="Kill the selected process, which restarts"),
        Binding("n", "next_run", show=False, tooltip="Go to your next live run"),
        Binding("question_mark", "keys", "keys", key_display="?", tooltip="This list"),
        Binding("q", "app.quit", "leave", tooltip="Leave; the run goes on (Ctrl-C too)"),
    ]

    def __init__(self, client: Client, readonly: bool, others: Sequence[Client]) -> None:
        super().__init__()
        self.status: dict[str, Any] = {}
        self.client = client
        self._readonly = readonly
        self._history: dict[str, Any] = {}
        self._others: dict[Path, History] = {other.dir: {} for other in others}
        """The histories of the runs whose curves are drawn too, by their folders."""
        self._troubled_until_s = 0.0
        self._wants_details: bool | None = None
        """The user's choice, which holds until new trouble comes. None leaves it to the run."""
        self._memory: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=200))
        self._notice = "connecting…"
        self._wake = asyncio.Event()
        """Setting this ends the wait between two polls, to show a request's effect at once.
        """

    def compose(self) -> ComposeResult:
        yield Lines(self._draw_header, "header")
        yield Lines(self._draw_hosts, "hosts")
        yield Lines(self._draw_summary, "summary")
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
        self._poll_others()

    def on_resize(self) -> None:
        self.call_after_refresh(self._show, curves=False)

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

    @work(exclusive=True, group="others")
    async def _poll_others(self) -> None:
        """Fetches the other runs' curves. It has its own task, so a silent one delays no status."""
        while others := self._others:
            for folder in others:
                # The curves that were fetched last stay, if the run is busy or has been deleted.
                with contextlib.suppress(RequestFailed, TimeoutError, JobError, OSError):
                    client = Client(RunFolder(folder))
                    others[folder] = await asyncio.to_thread(client.history, _ANSWER_S)
            self._show_curves()
            await asyncio.sleep(_POLLS_PER_PLOT * _POLL_S)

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
        self._fit_details()
        self._fit_header()
        self._fit_hosts()
        self._fit_slots()
        for panel in self.query(Lines).exclude("Plot"):
            panel.redraw()
        if self.status:
            count = len(self.status["leases"])
            title = line(f"Leases {count}", ("  IDs ×readers age", FAINT))
            entitle(self.query_one("#leases"), title)
            self.query_one(ActorTable).show(self.status)
            entitle(self.query_one("#summary"), summary.title(self.status))
            if curves:
                self._show_curves()

    def _show_curves(self) -> None:
        others = {path: each for path, each in self._others.items() if path != self.client.dir}
        labels = run_labels([self.client.dir, *others])
        histories = dict(zip(labels, [self._history, *others.values()], strict=True))
        self.query_one(Curves).show(self.status, histories)

    def _fit_details(self) -> None:
        """Shows the detailed panels in trouble or on request, and otherwise the summary."""
        now_s = time.monotonic()
        if summary.needs_details(self.status):
            if now_s >= self._troubled_until_s and self._wants_details is False:
                self._wants_details = None
            self._troubled_until_s = now_s + _DETAILS_STAY_S
        is_troubled = now_s < self._troubled_until_s
        are_shown = is_troubled if self._wants_details is None else self._wants_details
        self.set_class(are_shown, "-details")
        self.query_one("#summary").styles.height = 2 if self.status.get("slots") else 1
        table = self.query_one(ActorTable)
        table.can_focus = are_shown
        if are_shown != (self.focused is table):
            self.set_focus(table if are_shown else None)

    def _fit_header(self) -> None:
        header = self.query_one("#header")
        header.styles.height = max(len(self._draw_header(header.size.width or 80, 0)), 3)

    def _draw_summary(self, width: int, rows: int) -> list[Text]:
        return summary.lines(self.status, width) if self.status else []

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
        entitle(self.query_one("#slots"), slots.slots_title(ring, group, width - 4))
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
        self.app.push_screen(
            ActorDialog(self.client, str(event.row_key.value), bool(self.status.get("is_script")))
        )

    def action_keys(self) -> None:
        keys = []
        for binding in self.BINDINGS:
            if not (isinstance(binding, Binding) and binding.tooltip):
                continue
            if self.check_action(binding.action.partition("(")[0], ()) is not False:
                keys.append((binding.key_display or binding.key, binding.tooltip))
        self.app.push_screen(KeysDialog(keys))

    def action_details(self) -> None:
        self._wants_details = not self.has_class("-details")
        self._show(curves=False)

    def action_select(self) -> None:
        """Opens the details. Once they are open, their table takes these keys."""
        self._wants_details = True
        self._show(curves=False)

    @work(exclusive=True, group="switches")
    async def action_others(self) -> None:
        found = await asyncio.to_thread(runs_beside, self.client.dir)
        if not (runs := sorted({*found, *self._others} - {self.client.dir})):
            return self.notify("No other run is live, or lies under ./runs.", timeout=3)
        chosen = await self.app.push_screen_wait(OthersDialog(runs, list(self._others)))
        self._others = {folder: self._others.get(folder, {}) for folder in chosen}
        self._show_curves()
        self._poll_others()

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
            self._ask("Stop the last data worker?", consequence, lambda: self.client.workers(0))

    def action_pause(self) -> None:
        if self.status["state"] in ("paused", "held"):
            self._send(self.client.resume)
        else:
            consequence = "Training stops and frees its GPUs. Its state stays in memory."
            self._ask("Pause the run?", consequence, self.client.pause)

    def action_checkpoint(self) -> None:
        self._send(self.client.checkpoint)

    def action_restart(self) -> None:
        if not self.has_class("-details"):  # The user must see which process is selected.
            self.action_select()
        elif actor := self.query_one(ActorTable).selected:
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

    def __init__(
        self, client: Client, readonly: bool = False, others: Sequence[Client] = ()
    ) -> None:
        # Without the terminal's own colours, Textual would answer NO_COLOR with shades of grey.
        super().__init__(ansi_color="NO_COLOR" in os.environ)
        self.overview = Overview(client, readonly, others)

    def on_mount(self) -> None:
        self.theme = "tokyo-night"
        self.push_screen(self.overview)
