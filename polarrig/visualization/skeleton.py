"""Drawing of SMPL skeletons."""

import cv2
import numpy as np

from polarrig.skeleton import SMPL_PARENTS
from polarrig.utils.arrays import FloatArray, ImageArray


def draw_skeleton(image: ImageArray, joints_px: FloatArray, color: tuple[int, int, int]) -> None:
    """Draw the bones between the SMPL joints `joints_px`, shape (24, 2), on `image` in place."""
    endpoints = np.clip(np.nan_to_num(joints_px), -1e4, 1e4).round().astype(np.int32)
    bones = np.stack([endpoints[1:], endpoints[SMPL_PARENTS[1:]]], axis=1)
    cv2.polylines(image, list(bones), False, color, 1, cv2.LINE_AA)
