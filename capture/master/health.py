"""The alarms that the master derives from a node's heartbeat."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from capture.network.messages import Heartbeat
from capture.sensors import get_sensor_driver
from polarrig.settings.capture import CaptureSettings

_MAX_CLOCK_ERROR_MS = 2.0
_MAX_SATURATED_FRACTION = 0.01
_MAX_DOLP_NOISE = 0.04
"""The DoLP of skin or cloth that is inclined by 45 degrees."""
_TOLERATED_INTERFERENCE_FRACTION = 0.1
_MAX_QUEUE_FILL_FRACTION = 0.5
_MIN_FREE_BYTES = 10**9
_MIN_COLOR_FPS = 20
"""A Kinect's color camera runs at 30 fps, or at 15 fps in dim light."""
_MIN_DEPTH_FPS = 25
"""Dim light does not slow a depth camera."""

type AlarmLevel = Literal["blocks", "invalidates", "warns"]


@dataclass(frozen=True)
class Alarm:
    """A problem of one node, for the operator."""

    node: str
    text: str
    """The problem and its remedy. It has no measured value, so that repeats compare equal."""
    level: AlarmLevel
    """`blocks` prevents a take from starting. `invalidates` requires a retake if it persists."""
    tolerated_fraction: float = 0.25
    """The fraction of a take for which an `invalidates` alarm may be active."""

    def __str__(self) -> str:
        return f"{self.node}: {self.text}"


def find_alarms(
    node: str,
    heartbeat: Heartbeat | None,
    settings: CaptureSettings,
    *,
    expect_subject: bool = True,
) -> Iterator[Alarm]:
    """Yield an alarm for each problem in a node's heartbeat.

    Args:
        node: The node's name.
        heartbeat: The node's latest heartbeat, or None if the node has timed out.
        settings: The rig's settings.
        expect_subject: Whether a tracked person should be in view. False for board and sync takes.
    """
    make_alarm = partial(Alarm, node)
    if heartbeat is None:
        yield make_alarm("Not connected. Check its cable, and that `polarrig node` runs.", "blocks")
        return
    node_settings = settings.nodes[node]
    if heartbeat.fault:
        yield make_alarm(heartbeat.fault, "blocks")
    elif not heartbeat.ready:
        yield make_alarm("The sensor is starting.", "blocks")
    if heartbeat.free_bytes < _MIN_FREE_BYTES:
        yield make_alarm("The disk is full. Run `polarrig collect --delete`.", "blocks")
    elif heartbeat.free_bytes < settings.low_disk_gb * 1e9:
        yield make_alarm("The disk is nearly full. Run `polarrig collect --delete`.", "warns")
    if heartbeat.queue_fill_fraction > _MAX_QUEUE_FILL_FRACTION:
        if heartbeat.cpu_bound:
            yield make_alarm("The CPU is overloaded. Close other programs.", "warns")
        else:
            yield make_alarm("The disk is too slow. Use an SSD.", "warns")
    if heartbeat.transfer_losses:
        text = "Frames are lost between the camera and its PC. Check the cable and the CPU's load."
        yield make_alarm(text, "warns")
    if (heartbeat.clock_error_ms or 0) > _MAX_CLOCK_ERROR_MS:
        text = f"The clock error may exceed {_MAX_CLOCK_ERROR_MS:g} ms. Use a wired network."
        yield make_alarm(text, "warns")
    cameras = node_settings.get_camera_names(node)
    color_fps, depth_fps = (
        heartbeat.fps.get(cameras.get(kind, ""), 0) for kind in ("color", "depth")
    )
    if 0 < depth_fps < _MIN_DEPTH_FPS:
        text = "Frames are dropped before they are read. The CPU or the USB link is overloaded."
        yield make_alarm(text, "warns")
    elif 0 < color_fps < _MIN_COLOR_FPS:
        yield make_alarm("The color camera has slowed to 15 fps. Add light.", "warns")
    if heartbeat.saturated_fraction > _MAX_SATURATED_FRACTION:
        text = "The polarization image is saturated. Reduce `exposure_ms` or the light."
        yield make_alarm(text, "invalidates")
    time_of_flight_count = sum(other.time_of_flight for other in settings.nodes.values())
    if heartbeat.depth_disturbed and node_settings.time_of_flight and time_of_flight_count > 1:
        remedy = (
            "Check the sync cables" if getattr(node_settings, "wired", None) else "Use sync cables"
        )
        text = f"Another depth camera interferes. {remedy}, or aim the cameras further apart."
        yield make_alarm(text, "invalidates", _TOLERATED_INTERFERENCE_FRACTION)
    if not expect_subject:
        return
    if heartbeat.dolp_noise > _MAX_DOLP_NOISE:
        text = "The polarization is too weak for its noise. Add light, or raise `exposure_ms`."
        yield make_alarm(text, "invalidates")
    if heartbeat.subject_in_view is False:
        yield make_alarm("The subject is not fully in view.", "invalidates")
    tracks_skeletons = "skeletons" in get_sensor_driver(node_settings.sensor).stream_kinds
    if tracks_skeletons and heartbeat.ready and heartbeat.subject_in_view is None:
        text = "The sensor delivers no skeletons. They need DirectX 11 graphics."
        yield make_alarm(text, "warns")
