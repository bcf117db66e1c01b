"""The built-in rehearsal scenes, and rendering of a scene into the loop that the nodes replay."""

import logging
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from capture.master.plan import REHEARSAL_SUBJECT, PlannedTake
from capture.sensors import get_sensor_driver
from capture.sync.phase import FREE_RUNNING_PERIOD_NS
from polarrig.geometry.camera import Camera
from polarrig.recording import RecordingWriter
from polarrig.settings.capture import FREE_RUNNING_FPS, PHSPD_NODES, NodeSettings
from polarrig.utils.progress import show_progress_bar
from simulation.board import build_board_scene
from simulation.conditions import Conditions
from simulation.live.replay import ALL_STREAMS, Replay
from simulation.live.rig import build_rehearsal_rig, list_rgbd_nodes
from simulation.motion.actions import generate_action_clip
from simulation.motion.placement import place_clip_on_stage
from simulation.scene.room import build_room
from simulation.scene.subject import generate_subject
from simulation.scene.surfaces import Scene, Surface
from simulation.sensors.cameras import sensor

logger = logging.getLogger(__name__)

_FRAMES_PER_BOARD_POSE = 2
_BOARD_POSES_PER_NODE = 8
_FREE_RUNNING_PHASES_MS = (9.0, 1.0, 14.0)
"""The phases span 13 ms, as those of three free-running Kinects do on average. Each image is
still nearest to its own polarization image if a clock is 5 ms off, which the board's loop needs."""
_TRIGGER_PHASE_MS = 9.0
"""The master triggers the polarization camera at the phase of the middle Kinect."""
_COLOR_AFTER_DEPTH_MS = 6.25
_GRAVITY_M_S2 = 9.81
_JUMP_START_S, _JUMP_DURATION_S = 0.25, 0.45


def create_subject_replay(
    frames: int = 30, conditions: Conditions = ALL_STREAMS, seed: int = 0
) -> Replay:
    """Create a loop of the subject `seed`, boxing. It plays forward and backward, continuously."""
    rng, loop_duration_s = np.random.default_rng(0), frames / FREE_RUNNING_FPS
    subject = generate_subject(seed)
    clip = generate_action_clip("boxing", rng)
    motion = place_clip_on_stage(clip, subject.body, loop_duration_s, rng)

    def build_moving_surfaces(time_s: float) -> list[Surface]:
        motion_time_s = loop_duration_s / 5 * (1 - np.cos(2 * np.pi * time_s / loop_duration_s))
        return [subject.build_surface_at(motion, motion_time_s)]

    return Replay(Scene(build_room(), build_moving_surfaces), frames, conditions)


def create_board_replay(
    pose_count: int | None = None,
    conditions: Conditions = ALL_STREAMS,
    nodes: Mapping[str, NodeSettings] = PHSPD_NODES,
) -> Replay:
    """Create a loop that holds the calibration board still for two frames in each pose.

    The board's continuous trajectory would not fit in the nodes' memory. By default there are
    eight poses for each of `nodes`.
    """
    rig = build_rehearsal_rig(conditions, nodes)
    pose_count = pose_count or _BOARD_POSES_PER_NODE * len(nodes)
    continuous_scene = build_board_scene(rig, pose_count, np.random.default_rng(0))
    scene = Scene(
        continuous_scene.room,
        lambda time_s: continuous_scene.surfaces_at(
            time_s * FREE_RUNNING_FPS // _FRAMES_PER_BOARD_POSE
        ),
    )
    return Replay(scene, _FRAMES_PER_BOARD_POSE * pose_count, conditions)


def create_sync_replay(conditions: Conditions = ALL_STREAMS) -> Replay:
    """Create a loop of a subject who stands still, and makes one quick jump."""
    rng, subject = np.random.default_rng(0), generate_subject(0)
    standing_motion = place_clip_on_stage(
        generate_action_clip("waiting", rng), subject.body, 1, rng
    )
    takeoff_speed_m_s = _GRAVITY_M_S2 * _JUMP_DURATION_S / 2

    def build_moving_surfaces(time_s: float) -> list[Surface]:
        flight_s = time_s - _JUMP_START_S
        height_m = max(0, takeoff_speed_m_s * flight_s - _GRAVITY_M_S2 * flight_s**2 / 2)
        translation = standing_motion.translations[0] + (0, 0, height_m)
        return [subject.build_surface(standing_motion.poses[0], translation)]

    return Replay(Scene(build_room(), build_moving_surfaces), FREE_RUNNING_FPS, conditions)


def create_take_replay(
    take: PlannedTake, conditions: Conditions, nodes: Mapping[str, NodeSettings]
) -> Replay:
    """Create the built-in loop for the purpose of `take`. Each subject has a body of their own."""
    if take.purpose == "sync":
        return create_sync_replay(conditions)
    if take.purpose == "board":
        return create_board_replay(conditions=conditions, nodes=nodes)
    seed = 0 if take.subject == REHEARSAL_SUBJECT else zlib.crc32(take.subject.encode())
    return create_subject_replay(conditions=conditions, seed=seed)


def _get_phase_ms(camera: Camera, nodes: Mapping[str, NodeSettings]) -> float:
    """Return when `camera` exposes. Wired cameras share the phase of the polarization camera."""
    phase_ms = _TRIGGER_PHASE_MS
    if camera.device and not getattr(nodes[camera.device], "wired", None):
        index = list_rgbd_nodes(nodes).index(camera.device)
        phase_ms = _FREE_RUNNING_PHASES_MS[index % len(_FREE_RUNNING_PHASES_MS)]
    return phase_ms + _COLOR_AFTER_DEPTH_MS * (camera.kind == "color")


def render_loop(
    replay: Replay,
    output_directory: Path,
    nodes: Mapping[str, NodeSettings] = PHSPD_NODES,
    *,
    show_progress: bool = True,
) -> None:
    """Render a replay to `loop.mcap` in `output_directory`, with the streams that `nodes` have.

    Each camera is rendered at the phase at which it will expose, so that the replayed images match
    their timestamps.
    """
    rig = build_rehearsal_rig(replay.conditions, nodes)
    logger.info("Rendering a loop of %d frames into %s", replay.frames, output_directory)

    def render_camera(camera: Camera, rng: np.random.Generator) -> None:
        camera_sensor = sensor(camera, replay.scene.room, replay.conditions, rng)
        phase_ms = _get_phase_ms(camera, nodes)
        stream_kinds = get_sensor_driver(nodes[camera.device or camera.name].sensor).stream_kinds
        for frame in range(replay.frames):
            time_ns = round(phase_ms * 1e6 + frame * FREE_RUNNING_PERIOD_NS)
            samples = camera_sensor.expose(replay.scene.surfaces_at(time_ns / 1e9))
            for kind, sample in samples.items():
                if kind in stream_kinds:
                    writer.write_sample(camera.name, kind, time_ns, sample)
            advance(1)

    progress_bar = show_progress_bar("Rendering the loop", replay.frames * len(rig.cameras))
    with (
        progress_bar if show_progress else nullcontext(lambda _: None) as advance,
        RecordingWriter(output_directory / "loop.mcap") as writer,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(render_camera, rig, np.random.default_rng(0).spawn(len(rig.cameras))))
