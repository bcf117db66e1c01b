"""Simulation of a calibration take, in which a board is carried through the studio."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation

from polarrig.board import DEFAULT_BOARD, CalibrationBoard
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.transforms import make_rigid_transform, normalize_vectors, transform_points
from polarrig.study import Study
from polarrig.take import RecordedSource, TakeInfo
from polarrig.utils.arrays import FloatArray, ImageArray
from polarrig.utils.progress import show_progress_bar
from simulation.conditions import DEFAULT_CONDITIONS, Conditions
from simulation.scene.room import build_room
from simulation.scene.surfaces import Scene, Surface
from simulation.sensors.rig import build_studio_rig
from simulation.takes import create_take_directory, record_take

logger = logging.getLogger(__name__)

BOARD_TAKE_DURATION_S = 60.0
BOARD_WARP_M = (0.0012, -0.0007)
"""The deviation of the board's center from a plane, across its width and across its height."""

_MARGIN_SQUARES = 1 / 3
"""The width of the white margin around the pattern."""
_TEXELS_PER_SQUARE = 96
_PAPER_LEVEL, _INK_LEVEL = 225, 25
_BOARD_THICKNESS_M = 0.005
_VERTICES_PER_SIDE = 13
_HEIGHT_RANGE_M = (0.65, 2.0)
# The board's positions in front of each camera: the image's x and y from -1 to 1, and the range as
# a fraction of the camera's horizontal distance from the origin.
_WAYPOINTS = np.array(
    [(-0.7, -0.5, 0.9), (-0.6, 0.6, 0.7), (0, 0.2, 1.25),
     (0.65, 0.6, 0.75), (0.7, -0.5, 1), (0, -0.3, 0.6)]
)  # fmt: skip


def simulate_board(
    study: Study | Path | str,
    name: str = "board",
    *,
    seed: int = 0,
    frames: int = 100,
    conditions: Conditions = DEFAULT_CONDITIONS,
) -> Rig:
    """Add a simulated take of the default calibration board to a study.

    Args:
        study: The study, which is created if it does not exist.
        name: The name of the new take.
        seed: The random seed. `simulate` builds the same rig from the same `seed` and `conditions`.
        frames: The number of frames to keep, evenly spaced over about one minute.
        conditions: The rig and its errors. Infrared is always recorded, and skeletons never.

    Returns:
        The true rig.

    Raises:
        PolarrigError: The study already has a take called `name`, or `frames` is less than 1.
    """
    if frames < 1:
        raise PolarrigError(f"frames={frames}; expected at least 1. Pass a positive frame count.")
    study = study if isinstance(study, Study) else Study.open_or_create(study)
    study.require_unused_take_name(name)
    logger.info("Simulating %d frames of board take %s", frames, name)
    rng = np.random.default_rng(seed)
    rig = build_studio_rig(conditions, rng)
    frame_stride = max(round(BOARD_TAKE_DURATION_S * conditions.fps / frames), 1)
    scene = build_board_scene(rig, frames * frame_stride / conditions.fps, rng)
    conditions = conditions.model_copy(update={"infrared": True, "skeletons": False})
    with (
        create_take_directory(study, name) as directory,
        show_progress_bar("Simulating the board", frames) as advance,
    ):
        record_take(directory, rig, scene, frames, conditions, rng, advance, frame_stride)
    study.add_take(
        TakeInfo(
            name=name,
            subject="rig",
            purpose="board",
            calibration=study.settings.calibration,
            source=RecordedSource(),
        )
    )
    return rig


def build_board_scene(rig: Rig, duration_s: float, rng: np.random.Generator) -> Scene:
    """Build a scene in which the default board visits every camera once per `duration_s`."""
    board = CalibrationBoard.from_string(DEFAULT_BOARD)
    trajectory = generate_board_trajectory(rig, board, duration_s, rng)
    texture = render_board_texture(board)
    return Scene(
        build_room(), lambda time_s: build_board_surfaces(board, trajectory(time_s), texture)
    )


def generate_board_trajectory(
    rig: Rig, board: CalibrationBoard, duration_s: float, rng: np.random.Generator
) -> Callable[[float], FloatArray]:
    """Generate a trajectory that shows the board to each camera at several ranges and tilts.

    Args:
        rig: The cameras. A depth camera gets no waypoints, since it is beside a color camera.
        board: The board, whose center follows the trajectory.
        duration_s: The period of the trajectory.
        rng: The source of the waypoints' jitter and tilt.

    Returns:
        A function from a time in seconds to `world_from_board`, shape (4, 4).
    """
    cameras = [camera for camera in rig if camera.kind != "depth"]
    cameras.sort(key=lambda camera: np.arctan2(camera.position[0], -camera.position[1]))
    knots = np.array(
        [_sample_board_pose(camera, waypoint, rng) for camera in cameras for waypoint in _WAYPOINTS]
    )
    knots = np.r_[knots, knots[:1]]
    # Time is proportional to chord length, so that the speed is roughly constant.
    distances = np.cumsum(np.r_[0, np.linalg.norm(np.diff(knots, axis=0), axis=1)])
    spline = CubicSpline(distances * duration_s / distances[-1], knots, bc_type="periodic")
    board_center = np.r_[board.size_m / 2, 0]

    def compute_world_from_board(time_s: float) -> FloatArray:
        position, z_direction, roll_rad = np.split(spline(time_s), [3, 6])
        x_axis = normalize_vectors(np.cross(z_direction, [0, 0, 1]))
        z_axis = normalize_vectors(z_direction)
        upright_rotation = np.c_[x_axis, np.cross(z_axis, x_axis), z_axis]
        rotation = upright_rotation @ Rotation.from_rotvec([0, 0, roll_rad[0]]).as_matrix()
        return make_rigid_transform(rotation, position - rotation @ board_center)

    return compute_world_from_board


def _sample_board_pose(
    camera: Camera, waypoint: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Return the board's center, the normal of its back and its roll in radians, shape (7,)."""
    pixel = (waypoint[:2] + rng.normal(0, 0.05, 2) + 1) / 2 * camera.size
    ray = camera.compute_world_rays(pixel)
    position = camera.position + ray * waypoint[2] * np.linalg.norm(camera.position[:2])
    position[2] = np.clip(position[2], *_HEIGHT_RANGE_M)
    tilt = normalize_vectors(np.cross(ray, rng.normal(size=3))) * rng.uniform(0.35, 0.7)
    return np.r_[position, normalize_vectors(ray + tilt), rng.normal(0, 0.25)]


def render_board_texture(board: CalibrationBoard) -> ImageArray:
    """Render the board's pattern and margin as an 8-bit grey image."""
    size_squares = np.array([board.rows, board.columns]) + 2 * _MARGIN_SQUARES
    shape = np.rint(size_squares * _TEXELS_PER_SQUARE).astype(int)
    texture = np.full(shape, _PAPER_LEVEL, np.uint8)
    for x, y, side in board.compute_black_cells() / board.square_m:
        edges = (np.array([x, y, x + side, y + side]) + _MARGIN_SQUARES) * _TEXELS_PER_SQUARE
        left, top, right, bottom = np.rint(edges).astype(int)
        texture[top:bottom, left:right] = _INK_LEVEL
    return texture


def build_board_surfaces(
    board: CalibrationBoard, world_from_board: FloatArray, texture: ImageArray
) -> list[Surface]:
    """Build the slightly warped board: its textured front, and a plain back that occludes it."""
    count, margin_m = _VERTICES_PER_SIDE, _MARGIN_SQUARES * board.square_m
    uv = np.mgrid[0 : 1 : count * 1j, 0 : 1 : count * 1j].T.reshape(-1, 2)
    xy = uv * (board.size_m + 2 * margin_m) - margin_m
    vertices = np.c_[xy, (1 - np.square(2 * xy / board.size_m - 1)) @ BOARD_WARP_M]
    cell_corners = np.arange(count**2).reshape(count, count)[:-1, :-1].reshape(-1, 1, 1)
    faces = (cell_corners + np.array([[0, count, 1], [1, count, count + 1]])).reshape(-1, 3)
    white = np.ones_like(vertices)
    front = transform_points(world_from_board, vertices)
    back = transform_points(world_from_board, vertices + np.array([0, 0, _BOARD_THICKNESS_M]))
    # `closed` enables back-face culling, so each surface is visible from its own side only.
    return [
        Surface(front, faces, white, texture, uv, closed=True),
        Surface(back, faces[:, ::-1].copy(), 0.6 * white, closed=True),
    ]
