"""The dashboard. It only draws the client's status and sends its requests."""

import asyncio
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
from tenure.tui.screens import Confirm, Details, Keys, Replace
from tenure.tui.text import FAINT, line, plain
from tenure.tui.widgets import Actors, Lines, entitle

_POLL_S = 1.0
_CURVES_EVERY = 5  # Polls. Plots cost more to draw than all the rest.
_ANSWER_S = 3.0
_WIDTHS = [(0, "-narrow"), (150, "-wide")]
_HEIGHTS = [(0, "-short"), (36, "-tall")]
_ACTIONS = ("replace", "workers", "pause", "checkpoint", "restart", "stop")


class Overview(Screen[None]):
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

    def compose(self) -> ComposeResult:
        def when_known(draw: Callable[[int, int], list[Text]]) -> Callable[[int, int], list[Text]]:
            return lambda width, rows: draw(width, rows) if self.status else []

        yield Lines(self._draw_header, "header")
        yield Lines(self._draw_hosts, "hosts")
        yield Lines(self._draw_slots, "slots", "Slots")
        with Grid():
            yield Actors()
            yield Lines(when_known(lambda *size: panels.leases(self.status, *size)), "leases")
            yield Lines(
                when_known(lambda *size: panels.memory(self.status, self._memory, *size)),
                "memory",
                "Memory",
            )
        yield Curves()
        yield Lines(when_known(lambda *size: panels.events(self.status, *size)), "events", "Events")
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._poll()

    @work(exclusive=True, group="polls")
    async def _poll(self) -> None:
        polls = 0
        while True:
            before, curves = self.status, polls % _CURVES_EVERY == 0
            try:
                self.status = await asyncio.to_thread(self.client.status, _ANSWER_S)
                curves |= any(
                    before.get(key) != self.status[key] for key in ("state", "generation")
                )
                if curves:
                    self._history = await asyncio.to_thread(self.client.history, _ANSWER_S)
                self._notice = ""
                self._note_memory()
            except (RequestFailed, TimeoutError) as error:
                self._notice = f"{error}; reconnecting…"
            if before.get("live") != self.status.get("live"):
                self.refresh_bindings()
            self._show(curves)
            polls = 0 if self._wake.is_set() else polls + 1
            self._wake.clear()
            waking = asyncio.ensure_future(self._wake.wait())
            await asyncio.wait([waking], timeout=_POLL_S)
            waking.cancel()

    def _note_memory(self) -> None:
        if self.status["live"]:
            for gpu in self.status["gpus"]:
                self._memory[gpu["uuid"]].append(gpu["used_bytes"] or 0)
            for actor in self.status["actors"]:
                if actor["role"] == "consumer":
                    self._memory[actor["name"]].append(actor["memory_bytes"] or 0)

    def _show(self, curves: bool) -> None:
        self._fit_hosts()
        self._fit_slots()
        for panel in self.query(Lines):
            panel.redraw()
        if self.status:
            count = len(self.status["leases"])
            title = line(f"Leases {count}", ("  IDs ×readers age", FAINT))
            entitle(self.query_one("#leases"), title)
            self.query_one(Actors).show(self.status)
            if curves:
                self.query_one(Curves).show(self.status, self._history)

    def _draw_header(self, width: int, rows: int) -> list[Text]:
        if not self.status:
            return [line(plain(self._notice, FAINT))]
        speeds = self._history.get("samples_per_s", ())
        return panels.header(self.status, speeds, width, self._notice)

    def _fit_hosts(self) -> None:
        panel, count = self.query_one("#hosts"), len(self.status.get("hosts", ()))
        panel.display = bool(count)
        if count:
            entitle(panel, hosts.title(self.status))
            rows = min(count, 8 if self.has_class("-tall") else 3)
            panel.styles.height = rows

    def _fit_slots(self) -> None:
        panel = self.query_one("#slots")
        wanted = -(-(self.status.get("slots", {}).get("total", 0) + 3) // max(panel.size.width, 1))
        rows = min(wanted, 3 if self.has_class("-tall") else 1) + 1 + bool(self.status.get("lanes"))
        panel.styles.height = rows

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
        return [*lines, *[Text()] * (rows - len(lines)), *below]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action not in _ACTIONS:
            return True
        return not self._readonly and (
            (self.status.get("live") and "workers" in self.status) or None
        )

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        self.app.push_screen(Details(self.client, str(event.row_key.value)))

    def action_keys(self) -> None:
        keys = [("↑ ↓", "Select an actor"), ("enter", "Its log, traceback, cost report and stack")]
        for binding in self.BINDINGS:
            if isinstance(binding, Binding) and binding.tooltip:
                acts = binding.action.partition("(")[0] in _ACTIONS
                keys += [(binding.key_display or binding.key, binding.tooltip)] * (
                    not (acts and self._readonly)
                )
        self.app.push_screen(Keys(keys))

    def action_next_curve(self) -> None:
        self.query_one(Curves).first += 1
        self._show(curves=True)

    def action_log(self) -> None:
        self.query_one(Curves).is_log ^= True
        self._show(curves=True)

    def action_close_up(self) -> None:
        curves = self.query_one(Curves)
        looks = curves.first, curves.is_log, self._readonly
        self.app.push_screen(CloseUp(self.client, lambda: self._history, *looks))

    @work(exclusive=True, group="switches")
    async def action_next_run(self) -> None:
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
        self.app.push_screen(Replace(self.client, self.status), lambda _: self._wake.set())

    def action_workers(self, change: int) -> None:
        count = max(self.status["workers"] + change, 0)
        if count:
            self.status["workers"] = count  # So that quick presses add up.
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
        if actor := self.query_one(Actors).selected:
            consequence = "It is killed, and the run recovers as it would from a crash."
            self._ask(f"Restart {actor}?", consequence, lambda: self.client.restart(actor))

    def action_stop(self) -> None:
        consequence = "It writes a checkpoint and ends. The same `tenure start` continues it."
        self._ask("Stop the run?", consequence, self.client.stop)

    def _ask(self, question: str, consequence: str, request: Callable[[], Request]) -> None:
        def on_answer(agreed: bool | None) -> None:
            if agreed:
                self._send(request)

        self.app.push_screen(Confirm(question, consequence), on_answer)

    @work(group="requests")
    async def _send(self, request: Callable[[], Request]) -> None:
        try:
            self.notify(plain((await request())["message"]).plain, markup=False, timeout=3)
        except RequestFailed as error:
            self.notify(plain(error).plain, severity="error", markup=False)
        self._wake.set()


class Dashboard(App[None]):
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
