"""Read and write PHSPD's calibration files.

A file is a pickled dictionary of 7-vectors. `param_*` holds a camera's intrinsics as (fx, fy, cx,
cy) and three distortion coefficients. `d<N>p` (depth camera from polarization camera) and `cd<N>`
(color camera from depth camera) hold a quaternion (w, x, y, z) and a translation in millimetres.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Polarimetry, Rig, validate_focal_lengths
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.io.pickles import encode_pickle, load_pickle
from polarrig.phspd.layout import POLAR_CAMERA, get_camera_kind, get_view_number
from polarrig.utils.arrays import FloatArray

logger = logging.getLogger(__name__)


def read_rig(
    path: Path,
    sizes: Mapping[str, tuple[int, int]],
    polarimetry: Polarimetry,
    floor: FloatArray | None,
) -> Rig:
    """Read a calibration file as a rig whose world frame is the polarization camera's frame.

    The stored distortion is ignored, as in every published reader: in the published files, most
    of the polynomials are not monotonic inside the image.

    Args:
        path: A `CamParams*.pkl` file.
        sizes: The (width, height) of each camera to read, by camera name.
        polarimetry: The polarization camera's response, which the file does not store.
        floor: The floor plane, shape (4,), which the file does not store.

    Raises:
        PolarrigError: The file is unreadable, or a camera's entry is missing or invalid.
    """
    stored = load_pickle(path)

    def read_vector(key: str) -> FloatArray:
        try:
            values = np.asarray(stored[key], float).reshape(7)
            if np.isfinite(values).all() and values[:4].any():
                return values
        except (KeyError, IndexError, TypeError, ValueError):
            logger.debug("Cannot parse %r in %s", key, path, exc_info=True)
        raise PolarrigError(
            f"{path} has no valid entry {key!r}; expected 7 finite numbers. Copy the file again."
        )

    cameras = []
    for name, size in sizes.items():
        kind, view = get_camera_kind(name), get_view_number(name)
        fx, fy, cx, cy, *_ = read_vector(_get_intrinsics_key(name))
        matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        if name == POLAR_CAMERA:
            camera = Camera(name, kind, size, matrix, np.eye(4), polarimetry=polarimetry)
        else:
            camera_from_polar = _decode_transform(read_vector(f"d{view}p"))
            if kind == "color":
                camera_from_polar = _decode_transform(read_vector(f"cd{view}")) @ camera_from_polar
            camera = Camera(name, kind, size, matrix, camera_from_polar, device=f"kinect{view}")
        validate_focal_lengths(camera, path)
        cameras.append(camera)
    return Rig(tuple(cameras), floor)


def encode_rig(rig: Rig) -> bytes:
    """Encode a calibration file. `rig` must have PHSPD's camera names and no distortion."""
    stored = {}
    for camera in rig:
        (fx, _, cx), (_, fy, cy) = camera.matrix[:2]
        stored[_get_intrinsics_key(camera.name)] = np.array([fx, fy, cx, cy, 0, 0, 0], float)
        if camera.name == POLAR_CAMERA:
            continue
        # A color camera without a paired depth camera is stored as its own depth camera.
        depth = (rig.find_paired_camera(camera) or camera) if camera.kind == "color" else camera
        view = get_view_number(camera.name)
        depth_from_polar = depth.camera_from_world @ rig[POLAR_CAMERA].world_from_camera
        stored[f"d{view}p"] = _encode_transform(depth_from_polar)
        if camera.kind == "color":
            color_from_depth = camera.camera_from_world @ depth.world_from_camera
            stored[f"cd{view}"] = _encode_transform(color_from_depth)
    return encode_pickle(stored)


def _get_intrinsics_key(camera: str) -> str:
    return f"param_{camera[0]}{get_view_number(camera)}"


def _decode_transform(vector: FloatArray) -> FloatArray:
    w, x, y, z = vector[:4]
    return make_rigid_transform(Rotation.from_quat([x, y, z, w]).as_matrix(), vector[4:] / 1000)


def _encode_transform(transform: FloatArray) -> FloatArray:
    x, y, z, w = Rotation.from_matrix(transform[:3, :3]).as_quat(canonical=True)
    return np.array([w, x, y, z, *transform[:3, 3] * 1000])
