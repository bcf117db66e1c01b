"""The review page: its controls, and the single worker thread that executes their actions."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
import viser
from threadpoolctl import threadpool_limits

from annotate.review.panels import render_cameras_panel, render_status_panel
from annotate.review.playback import MAX_PLAYBACK_RADIUS_FRAMES, iterate_playback_frames
from annotate.review.scene import FrameVisualization, ViewerScene
from annotate.review.server import add_client_script, start_private_server
from annotate.review.session import Place, ReviewSession
from annotate.review.verdict_guard import VerdictGuard
from annotate.storage.decisions import Decision, serialize_edits
from annotate.storage.takes import FrameChunk
from polarrig.errors import PolarrigError
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray
from polarrig.utils.files import compute_fingerprint

logger = logging.getLogger(__name__)

type PageAction = Callable[[], object]

_VISUALIZATION_CACHE_SIZE = 2 * MAX_PLAYBACK_RADIUS_FRAMES + 2
_MAIN_PANEL_WIDTH_PX, _CAMERAS_PANEL_WIDTH_PX = 320, 460
"""These leave 500 pixels for the 3D view in a window that is 1280 pixels wide."""
_MIN_DRAG_M = 1e-3
_JOINT_CYCLE = [
    SmplJoint[f"{side}_{part}"]
    for part in ("WRIST", "ANKLE", "ELBOW", "KNEE")
    for side in ("LEFT", "RIGHT")
]
"""The most often edited joints, which the M key selects in turn."""


@contextmanager
def serve_review_page(review: ReviewSession, port: int = 0) -> Iterator[str]:
    """Serve the page on the loopback interface, and yield its URL.

    All open tabs show the same frame.

    Args:
        review: The session that the page controls.
        port: The TCP port, or 0 for any free one.

    Raises:
        PolarrigError: If `port` is not available.
    """
    with (
        start_private_server(port) as (server, url),
        threadpool_limits(1),
        ThreadPoolExecutor(1) as worker,
    ):
        page = _ReviewPage(review, server, worker)
        worker.submit(page.warm_up).result()
        try:
            yield url
        finally:
            page.is_closing.set()


class _ReviewPage:
    """The page's controller. Event handlers only queue actions, which `worker` runs in order."""

    def __init__(
        self, review: ReviewSession, server: viser.ViserServer, worker: ThreadPoolExecutor
    ) -> None:
        self._review, self._server, self._worker = review, server, worker
        self._action_queue: deque[tuple[PageAction, float]] = deque()
        """Each waiting action, with the monotonic time at which it was received."""
        self._action_received_s = 0.0
        self._verdict_guard = VerdictGuard()
        self._visualization_cache: dict[tuple[Place, str], FrameVisualization] = {}
        self._selected_joint: SmplJoint | None = None
        self._show_overlay = True
        self._message = self._last_decision_message = ""
        self._is_playing = self._is_frame_input_edited = False
        self.is_closing = threading.Event()

        add_client_script(server, (files("annotate.review") / "data/page.js").read_text("utf-8"))
        gui = server.gui
        # The share button would publish the subjects' images through a tunnel.
        gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
        gui.set_panel_label("polarrig review")
        gui.main_panel.dock_right()
        gui.main_panel.set_width(_MAIN_PANEL_WIDTH_PX)
        panel = gui.add_panel()
        with panel.add_tab("Cameras"):
            self._cameras_panel = gui.add_html("")
        panel.dock_left()
        panel.set_width(_CAMERAS_PANEL_WIDTH_PX)
        self._status_panel = gui.add_html("")
        self._add_buttons_and_hotkeys()
        self._take_input: Any = gui.add_dropdown("Take", list(review.takes))
        self._frame_input: Any = gui.add_number("Frame", 0.0, step=1)
        self._frame_input.precision = 3  # With 0, the field would drop the point of "12.5".
        self._add_exchange_buttons()
        gui.add_markdown(
            "**Space** plays. **1** to **9** mute or unmute a view. **Esc** deselects."
        )
        self._take_input.on_update(self._make_value_handler(lambda take: review.go(Place(take, 0))))
        self._frame_input.on_update(self._make_value_handler(self._go_to_frame))
        self._scene = ViewerScene(server)
        self._scene.joint_markers.on_click(self._on_joint_click)
        self._scene.drag_handle.on_update(self._on_handle_drag)

    def warm_up(self) -> None:
        """Load the solver's compiled code, so that the first refit is fast, and draw the page."""
        take, frame = self._review.take, self._review.position.frame
        take.annotator.fit_chunk(FrameChunk(take.handle, frame, frame + 1))
        self._draw_page()
        self._run_idle_tasks()

    def _add_buttons_and_hotkeys(self) -> None:
        """Add the commands, avoiding W, A, S, D, Q, E and the arrows, which move viser's camera."""
        review = self._review
        groups: dict[str, list[tuple[Any, str, PageAction]]] = {
            "Decision": [
                ("Y", "Accept", partial(self._apply_verdict, review.accept)),
                ("X", "Reject", partial(self._apply_verdict, review.reject)),
            ],
            "Queue": [("P", "Previous", review.go_to_previous), ("N", "Next", review.go_to_next)],
            "Step": [
                ("J", "Back", partial(review.step_frames, -1)),
                ("L", "Forward", partial(review.step_frames, 1)),
            ],
            "Range": [("B", "Mark", review.mark_range), ("G", "Flagged", review.select_flagged)],
            "Edit": [("M", "Joint", self._select_next_joint), ("U", "Undo", self._undo_decision)],
            "Show": [("O", "Overlay", self._toggle_overlay), ("R", "Sample", review.switch_queue)],
        }
        for title, commands in groups.items():
            self._add_button_group(title, {f"{label} ({key})": a for key, label, a in commands})
            for key, label, action in commands:
                self._add_hotkey(f"{title}: {label}", key, action)
        self._add_hotkey("Ten frames back", "J", partial(review.step_frames, -10), "shift")
        self._add_hotkey("Ten frames forward", "L", partial(review.step_frames, 10), "shift")
        self._add_hotkey("Clear the joint and the range", "escape", self._clear_selection)
        self._add_hotkey("Play or stop", "space", self._toggle_playback)
        for number in range(1, 10):
            action = partial(self._toggle_view, number - 1)
            self._add_hotkey(f"Mute or unmute view {number}", str(number), action)

    def _add_exchange_buttons(self) -> None:
        """Add a button for each person's number, if any take has several people."""
        numbers = sorted({take.handle.person or 0 for take in self._review.takes.values()} - {0})
        actions: dict[str, PageAction] = {
            str(number): partial(
                self._apply_edit, partial(self._review.exchange_identities, number)
            )
            for number in numbers
        }
        if actions:
            self._add_button_group("Exchange with", actions)

    def _add_button_group(self, title: str, actions: dict[str, PageAction]) -> None:
        group = self._server.gui.add_button_group(title, list(actions))
        group.on_click(self._make_value_handler(lambda label: actions[label]()))

    # The event handlers are coroutines, because viser runs plain functions in arbitrary order.

    def _add_hotkey(self, label: str, key: Any, action: PageAction, modifier: Any = None) -> None:
        async def on_trigger(_: object) -> None:
            self._enqueue_action(action)

        self._server.gui.add_command(label, hotkey=key, modifier=modifier).on_trigger(on_trigger)

    def _make_value_handler(self, action: Callable[[Any], object]) -> Callable[[Any], Any]:
        async def on_change(event: Any) -> None:
            if event.client is not None:  # Without a client, this page itself set the value.
                self._enqueue_action(partial(action, event.target.value))

        return on_change

    async def _on_joint_click(self, event: Any) -> None:
        self._enqueue_action(partial(self._select_joint, SmplJoint(event.instance_index)))

    async def _on_handle_drag(self, event: Any) -> None:
        position = event.target.position
        if event.phase == "end":
            self._enqueue_action(partial(self._move_selected_joint, position))
        else:
            self._worker.submit(
                lambda: self._draw_cameras_panel(position, self._review.position.frame)
            )

    def _enqueue_action(self, action: PageAction) -> None:
        self._action_queue.append((action, time.monotonic()))
        self._worker.submit(self._run_next_action)

    def _run_next_action(self) -> None:
        action, self._action_received_s = self._action_queue.popleft()
        self._message, self._is_frame_input_edited = "", False
        self._is_playing &= action == self._toggle_playback  # Any other action stops playback.
        with self._display_errors():
            action()
        # A held key repeats faster than frames are drawn, so intermediate frames are skipped.
        if not self._action_queue or self._message:
            with self._display_errors():
                if self._is_playing:
                    self._play_motion()
                self._draw_page()
                self._run_idle_tasks()

    @contextmanager
    def _display_errors(self) -> Iterator[None]:
        try:
            yield
        except (PolarrigError, OSError) as error:
            logger.debug("A review action failed", exc_info=True)
            self._show_message(str(error))
        except Exception as error:  # The executor would discard it, and the page would seem hung.
            logger.exception("A review action raised an unexpected error")
            self._show_message(f"{error!r}. This is a bug in polarrig; please report it.")

    def _show_message(self, message: str) -> None:
        self._message = message
        self._draw_status_panel()
        self._server.flush()

    def _go_to_frame(self, number: float) -> None:
        review, self._is_frame_input_edited = self._review, True
        review.step_frames(int(number) - review.position.frame)
        if number != review.position.frame:
            self._message = (
                f"There is no frame {number:g}, so this is frame {review.position.frame}."
            )

    def _toggle_playback(self) -> None:
        self._is_playing = not self._is_playing

    def _play_motion(self) -> None:
        """Loop the frames around the current one, until an action arrives or no tab is open."""
        for frame in iterate_playback_frames(self._review):
            if self._action_queue:
                return
            if self.is_closing.is_set() or not self._server.get_clients():
                break
            self._draw_page(frame)
        self._is_playing = False

    def _apply_verdict(self, add_verdict: Callable[[], Decision]) -> None:
        if self._verdict_guard.admit_verdict(self._action_received_s):
            self._report_decision(f"Saved: {add_verdict()}.")
        else:
            self._message = (
                f"{self._last_decision_message} A decision that came too soon after it was ignored."
            )

    def _report_decision(self, message: str) -> None:
        self._message = self._last_decision_message = message
        self._verdict_guard.record_change()

    def _select_joint(self, joint: SmplJoint | None) -> None:
        self._selected_joint = joint

    def _clear_selection(self) -> None:
        self._selected_joint = None
        self._review.clear_range()

    def _select_next_joint(self) -> None:
        joint = self._selected_joint
        index = _JOINT_CYCLE.index(joint) + 1 if joint in _JOINT_CYCLE else 0
        self._selected_joint = _JOINT_CYCLE[index % len(_JOINT_CYCLE)]

    def _toggle_overlay(self) -> None:
        self._show_overlay = not self._show_overlay

    def _undo_decision(self) -> None:
        self._message = f"Undone: {self._review.undo()}."

    def _toggle_view(self, view_index: int) -> None:
        cameras = self._review.take.handle.loaded.get_cameras("color")
        if view_index < len(cameras):
            self._apply_edit(partial(self._review.toggle_camera, cameras[view_index].name))

    def _move_selected_joint(self, position: FloatArray) -> None:
        body = self._get_visualization(self._review.position).posed_body
        joint = self._selected_joint
        # A click on the handle without a drag is not an edit.
        if body and joint is not None and abs(body.joints[joint] - position).max() > _MIN_DRAG_M:
            self._apply_edit(partial(self._review.move_joint, joint, position))

    def _apply_edit(self, edit: PageAction) -> None:
        self._show_message("Refitting…")
        take = self._review.take
        was_expired = take.expired
        edit()
        message = f"Refitted: {take.decisions.history[-1]}."
        if expired_count := np.count_nonzero(take.expired & ~was_expired):
            message += f" Accepted frames that moved, and need a new decision: {expired_count}."
        self._report_decision(message)

    def _draw_page(self, playback_frame: int | None = None) -> None:
        """Draw the current frame, or `playback_frame` of the current take."""
        take, position = self._review.take, self._review.position
        is_still = playback_frame is None
        frame = position.frame if playback_frame is None else playback_frame
        visualization = self._get_visualization(Place(position.take, frame))
        with self._server.atomic():
            self._scene.show_frame(
                visualization,
                take.handle.loaded.rig,
                self._selected_joint if is_still else None,
                rejected=take.verdicts[frame] == "reject",
                recenter=is_still,
            )
            self._draw_cameras_panel(self._scene.drag_handle.position if is_still else None, frame)
            # Otherwise this could overwrite a partly typed number.
            if not self._action_queue and not self._is_frame_input_edited:
                self._take_input.value, self._frame_input.value = position
            self._draw_status_panel(playback_frame)
        self._server.flush()
        self._verdict_guard.record_drawing(time.monotonic())

    def _draw_status_panel(self, playback_frame: int | None = None) -> None:
        self._status_panel.content = render_status_panel(
            self._review, self._selected_joint, self._message, playback_frame
        )

    def _draw_cameras_panel(self, handle_position: FloatArray | None, frame: int) -> None:
        visualization = self._get_visualization(Place(self._review.position.take, frame))
        body, joint, drag = visualization.posed_body, self._selected_joint, None
        if body and joint is not None and handle_position is not None:
            drag = joint, handle_position - body.joints[joint]
        self._cameras_panel.content = render_cameras_panel(
            self._review, frame, visualization.closeups, self._show_overlay, drag
        )

    def _run_idle_tasks(self) -> None:
        """Prefetch the frames one key press away and store the labels, until an action arrives."""
        take_name, frame = self._review.position
        frame_count = len(self._review.take)
        neighbors = (Place(take_name, f) for f in (frame + 1, frame - 1) if 0 <= f < frame_count)
        for position in filter(None, (self._review.find_next_position(), *neighbors)):
            if self._action_queue:
                return
            try:
                self._get_visualization(position)
            except PolarrigError:  # The error is displayed if that frame is visited.
                logger.debug("Cannot prefetch %s", position, exc_info=True)
        if not self._action_queue:
            self._review.store_labels()

    def _get_visualization(self, position: Place) -> FrameVisualization:
        """Return a frame's visualization, through a least-recently-used cache."""
        take, cache = self._review.takes[position.take], self._visualization_cache
        key = position, compute_fingerprint(serialize_edits(take.decisions.edits))
        if (visualization := cache.pop(key, None)) is None:
            if take is self._review.take:
                fits = self._review.fits
            else:
                fits = take.annotator.load_corrected_fits(take.decisions)
            visualization = FrameVisualization.from_fits(take.annotator, fits, position.frame)
        cache[key] = visualization  # Reinsertion orders the keys by their last use.
        if len(cache) > _VISUALIZATION_CACHE_SIZE:
            del cache[next(iter(cache))]
        return visualization
