"""The operator's terminal console: its screen and its key bindings."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from rich import box
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from capture.master.collection import collect_take
from capture.master.health import Alarm, AlarmLevel
from capture.master.plan import (
    PlannedTake,
    list_planned_takes,
    list_remaining_actions,
    list_remaining_takes,
)
from capture.master.session import CaptureSession
from capture.storage.take_log import TakeLog
from capture.ui.keyboard import open_keyboard
from polarrig.errors import PolarrigError

logger = logging.getLogger(__name__)

_SYNC_TAKE = PlannedTake("sync", "rig", "sync", ("stand still, and make a few quick jumps",))
_BOARD_TAKE = PlannedTake("board", "rig", "board", ("show the board slowly to every camera",))
_SYNC_TAKE_DURATION_S = 10.0
_REFRESH_INTERVAL_S = 0.2
_IDLE_KEY_HELP = "space start   k keep   r redo   tab subject   s sync   b board   q quit"
_RECORDING_KEY_HELP = "space stop   n next action   Ctrl-C stop and quit"
_ALARM_STYLES: dict[AlarmLevel, str] = {
    "blocks": "bold red",
    "invalidates": "yellow",
    "warns": "yellow",
}


class OperatorConsole:
    """The state of the console, independent of a terminal.

    Args:
        session: An open session.
        subjects: The names of the subjects to record, in order. It must not be empty.
        preview_url: The URL of the live preview, to display.

    Attributes:
        quit_requested: Whether the operator has pressed `q`.
    """

    def __init__(self, session: CaptureSession, subjects: list[str], preview_url: str) -> None:
        self.quit_requested = False
        self._session = session
        self._subjects = subjects
        self._preview_url = preview_url
        self._subject = self._select_initial_subject()
        # Stopping a take and rendering a scene take seconds, while the screen must keep updating.
        self._executor = ThreadPoolExecutor(1)
        self._stop_future: Future[TakeLog] | None = None
        self._preparation: tuple[PlannedTake, Future[None]] | None = None
        self._error_message = ""
        self._blocking_alarms: set[Alarm] = set()

    def handle_key(self, key: str) -> None:
        """Execute the command that is bound to `key`. An error is displayed, not raised."""
        if self._stop_future or self._preparation:
            return
        self._error_message = ""
        with self._display_errors():
            if log := self._session.active_take:
                self._handle_recording_key(key.lower(), log)
            else:
                self._handle_idle_key(key.lower())

    @contextmanager
    def _display_errors(self) -> Iterator[None]:
        try:
            yield
        except (PolarrigError, OSError) as error:
            logger.debug("A command of the console failed", exc_info=True)
            self._error_message = str(error).splitlines()[0]

    def update_screen(self, ring_bell: Callable[[], None] = lambda: None) -> RenderableType:
        """Stop an expired take, poll the alarms, and return the screen's content.

        Args:
            ring_bell: Called when a blocking alarm starts during a take, because the operator is
                then watching the subject and not the screen.
        """
        if self._stop_future and self._stop_future.done():
            future, self._stop_future = self._stop_future, None
            with self._display_errors():
                future.result()
        elif self._preparation and self._preparation[1].done():
            (take, preparation), self._preparation = self._preparation, None
            with self._display_errors():
                preparation.result()
                self._start_take(take)
        elif not self._stop_future and self._session.take_expired:
            self._stop_future = self._executor.submit(self._finish_take)
        alarms = self._session.poll_alarms()
        blocking_alarms = {alarm for alarm in alarms if alarm.level == "blocks"}
        if self._session.active_take and blocking_alarms - self._blocking_alarms:
            ring_bell()
        self._blocking_alarms = blocking_alarms
        return Group(
            *self._render_header(),
            self._render_node_table(),
            *(Text(str(alarm), _ALARM_STYLES[alarm.level]) for alarm in alarms),
            Text(),
            *self._render_footer(),
        )

    def close(self) -> None:
        """Wait for a take that is being stopped."""
        self._executor.shutdown()

    def _select_initial_subject(self) -> str:
        # Start at the subject recorded last: an earlier one may have left with takes remaining.
        subjects, logs = self._subjects, self._session.logs.values()
        recorded = [log.subject for log in logs if log.subject in subjects]
        candidates = subjects[subjects.index(recorded[-1]) :] if recorded else subjects
        unfinished = (subject for subject in candidates if self._list_remaining_takes(subject))
        return next(unfinished, candidates[0])

    def _list_remaining_takes(self, subject: str) -> list[PlannedTake]:
        session = self._session
        kept_logs = [log for log in list(session.logs.values()) if log.is_kept(session.study)]
        return list_remaining_takes(session.settings, subject, kept_logs)

    @property
    def _next_take(self) -> PlannedTake | None:
        if self._session.latency_ns is None:
            return _SYNC_TAKE
        return next(iter(self._list_remaining_takes(self._subject)), None)

    @property
    def _last_finished_log(self) -> TakeLog | None:
        logs = list(self._session.logs.values())
        return next((log for log in reversed(logs) if log.statistics), None)

    def _handle_recording_key(self, key: str, log: TakeLog) -> None:
        if key == " ":
            self._stop_future = self._executor.submit(self._finish_take)
        elif key == "n" and (actions := list_remaining_actions(log)):
            self._session.begin_action(actions[0])

    def _handle_idle_key(self, key: str) -> None:
        if take := {" ": self._next_take, "s": _SYNC_TAKE, "b": _BOARD_TAKE}.get(key):
            if self._session.simulated_rig:
                self._preparation = take, self._executor.submit(self._session.prepare_take, take)
            else:
                self._start_take(take)
        elif key in ("k", "r") and (log := self._last_finished_log):
            self._session.save_log(log.copy_with(kept=key == "k"))
        elif key == "\t":
            next_index = self._subjects.index(self._subject) + 1
            self._subject = self._subjects[next_index % len(self._subjects)]
        self.quit_requested = key == "q"

    def _start_take(self, take: PlannedTake) -> None:
        self._session.start_take(take, _SYNC_TAKE_DURATION_S if take.purpose == "sync" else None)

    def _finish_take(self) -> TakeLog:
        """Stop the active take. Also collect a sync take, which measures the latencies."""
        log = self._session.stop_take()
        return collect_take(self._session, log.name) if log.purpose == "sync" else log

    def _render_header(self) -> list[Text]:
        if self._stop_future:
            return [Text(" CHECKING THE TAKE ", "bold black on yellow"), Text(), Text()]
        if self._preparation:
            badge = (" RENDERING THE SCENE ", "bold black on yellow")
            return [Text.assemble(badge, f"  {self._preparation[0].name}"), Text(), Text()]
        if log := self._session.active_take:
            seconds = max(0, self._session.master.read_time_ns() - log.interval.start_ns) // 10**9
            badge = (f" RECORDING {seconds // 60}:{seconds % 60:02} ", "bold white on red")
            return [
                Text.assemble(badge, f"  {log.name}"),
                Text.assemble("Now:  ", (log.actions[-1][0] if log.actions else "", "bold")),
                Text(f"Then: {', '.join(list_remaining_actions(log)) or 'stop'}"),
            ]
        planned_count = len(list_planned_takes(self._session.settings, self._subject))
        kept_count = planned_count - len(self._list_remaining_takes(self._subject))
        if self._blocking_alarms:
            badge = (" NOT READY ", "bold white on red")
        else:
            badge = (" READY ", "on green")
        take = self._next_take
        return [
            Text.assemble(badge, f"  {self._subject}: {kept_count} of {planned_count} kept"),
            Text.assemble("Next: ", (take.name if take else "this subject is done", "bold")),
            Text(f"      {', '.join(take.actions) if take else ''}"),
        ]

    def _render_node_table(self) -> Table:
        table = Table("Node", "Frame rate (fps)", box=box.SIMPLE_HEAD)
        for heading in ("Clock error", "Dropped", "Queue", "Free"):
            table.add_column(heading, justify="right")
        for node, heartbeat in self._session.master.get_heartbeats().items():
            if heartbeat is None:
                table.add_row(node, "disconnected", style="bold red")
                continue
            error_ms = heartbeat.clock_error_ms
            table.add_row(
                node,
                "  ".join(f"{camera} {fps:4.1f}" for camera, fps in heartbeat.fps.items()),
                "" if error_ms is None else f"{error_ms:.2f} ms",
                Text(str(heartbeat.dropped), "bold red" if heartbeat.dropped else ""),
                f"{heartbeat.queue_fill_fraction:.0%}",
                f"{heartbeat.free_bytes / 1e9:.0f} GB",
            )
        return table

    def _render_footer(self) -> list[Text]:
        lines = [Text(self._error_message, "bold red")] if self._error_message else []
        if (log := self._last_finished_log) and not self._stop_future:
            lines.append(Text(log.report(), "green" if log.verdict == "keep" else "bold red"))
        key_help = _RECORDING_KEY_HELP if self._session.active_take else _IDLE_KEY_HELP
        return [*lines, Text(f"Preview: {self._preview_url}"), Text(key_help, "dim")]


def run_console(session: CaptureSession, subjects: list[str], preview_url: str) -> None:
    """Run an `OperatorConsole` with these arguments in the terminal, until `q` or Ctrl-C."""
    console = OperatorConsole(session, subjects, preview_url)
    try:
        with open_keyboard() as read_key, Live(screen=True, auto_refresh=False) as live:
            while not console.quit_requested:
                live.update(console.update_screen(live.console.bell), refresh=True)
                if key := read_key(_REFRESH_INTERVAL_S):
                    console.handle_key(key)
    except KeyboardInterrupt:
        pass
    finally:
        console.close()
