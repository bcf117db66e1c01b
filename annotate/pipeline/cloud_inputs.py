"""Building the solver's point clouds from depth images."""

from dataclasses import replace

import numpy as np

from annotate.reconstruction.cloud import sample_person_points
from annotate.reconstruction.world import find_take_floor
from annotate.storage.takes import TakeHandle
from fitting.limbs import LIMB_MIDDLE_JOINTS, find_uncertain_limbs
from fitting.observations import (
    CloudObservations,
    Observations,
)
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_CLOUD_POINT_COUNT = 1200
"""For each frame, over all depth cameras. A single camera contributes half of it."""
_CLOUD_MARGIN_M = 0.15
"""The largest expected error of a limb that was fitted to joints alone."""
_UNCERTAIN_LIMB_MARGIN_M = 0.6
"""This margin around an upper arm or a thigh covers every position of the limb."""


def add_point_clouds(
    handle: TakeHandle, frames: IntArray, observations: Observations, joints: FloatArray
) -> tuple[Observations, BoolArray]:
    """Add the depth points near an initial fit to the observations.

    Args:
        handle: The take.
        frames: The frame indices of the observations.
        observations: From `build_fit_inputs`.
        joints: The initial fit's SMPL joints in metres, shape (frames, 24, 3).

    Returns:
        The observations with one cloud for each depth camera, and whether each depth image was
        readable, shape (frames, depth cameras).
    """
    take, settings = handle.loaded, handle.study.settings.annotate
    cameras = take.get_cameras("depth") if settings.surface != "none" else []
    point_count = _CLOUD_POINT_COUNT // max(len(cameras), 2)
    points, normals = np.full((2, len(cameras), len(frames), point_count, 3), np.nan)
    has_image = np.zeros((len(frames), len(cameras)), bool)
    floor = find_take_floor(take, frames, joints) if cameras else None
    margins_m = np.full(joints.shape[:2], _CLOUD_MARGIN_M)
    is_uncertain = find_uncertain_limbs(observations.joint_tracks[0])
    margins_m[:, LIMB_MIDDLE_JOINTS] = np.where(
        is_uncertain, _UNCERTAIN_LIMB_MARGIN_M, _CLOUD_MARGIN_M
    )
    for row, frame in enumerate(frames):
        depths_m = {
            view: camera.depth_m(image.pixels)
            for view, camera in enumerate(cameras)
            if (image := take.image(camera.name, frame))
        }
        for view, depth_m in depths_m.items():
            has_image[row, view] = True
            # The seed is constant, because a still subject must get the same sample each time.
            sampled_points, sampled_normals = sample_person_points(
                cameras[view], depth_m, joints[row], floor, margins_m[row], point_count, view
            )
            points[view, row, : len(sampled_points)] = sampled_points
            normals[view, row, : len(sampled_points)] = sampled_normals
    clouds = tuple(
        CloudObservations(
            camera.position.copy(),
            points[view],
            normals[view],
            take.get_lag_s(frames, camera),
            floor,
        )
        for view, camera in enumerate(cameras)
    )
    return replace(observations, clouds=clouds), has_image
