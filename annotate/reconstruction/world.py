"""A take's floor and up direction, from its calibration, its depth images and its subject."""

import numpy as np

from annotate.storage.takes import LoadedTake
from polarrig.geometry.floor import find_floor_in_depth
from polarrig.geometry.vertical import estimate_up
from polarrig.utils.arrays import FloatArray, IntArray


def find_take_floor(take: LoadedTake, frames: IntArray, joints: FloatArray) -> FloatArray | None:
    """Return the calibrated floor, or else the one in the first depth images of `frames`.

    Args:
        take: The take.
        frames: The frames to search for depth images, in order.
        joints: The subject's SMPL joints in metres, shape (any frames, 24, 3). NaN is ignored.

    Returns:
        The plane in the format of `Rig.floor`, or None if it is neither calibrated nor visible.
    """
    if take.rig.floor is not None:
        return take.rig.floor
    cameras = take.get_cameras("depth")
    for frame in frames:
        depths_m = [
            (camera, camera.depth_m(image.pixels))
            for camera in cameras
            if (image := take.image(camera.name, frame))
        ]
        if depths_m:
            return find_floor_in_depth(take.rig, depths_m, joints)
    return None


def find_floor_and_up(take: LoadedTake, joints: FloatArray) -> tuple[FloatArray | None, FloatArray]:
    """Return the floor as `find_take_floor` does, and the world's unit up vector, shape (3,).

    `joints` are the whole take's, shape (frames, 24, 3).
    """
    floor = find_take_floor(take, np.arange(len(take)), joints)
    return floor, estimate_up(joints, take.rig.cameras, floor)
