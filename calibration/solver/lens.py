"""A camera's intrinsics as a vector of nine parameters, with a prior that keeps them invertible.

The coefficients of a rational or fisheye lens are always given, and never solved. Its five
distortion parameters are 0 and have no effect.
"""

from dataclasses import replace

import cv2
import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray

MIN_RADIAL_DERIVATIVE, MAX_RADIAL_DERIVATIVE = 0.5, 1.4
"""Bounds on the derivative of the distorted radius by the undistorted one, within the image. At 0
the distortion is not invertible, and iterative undistortion stops converging well before that."""

_BARRIER_SCALE = 0.03
_FINITE_DIFFERENCE_STEP = 1e-6


def get_lens_parameters(camera: Camera) -> FloatArray:
    """Return fx, fy, cx, cy, k1, k2, p1, p2 and k3, which is the order of OpenCV's Jacobians."""
    distortion = np.zeros(5) if camera.wide_angle_lens else camera.distortion
    return np.r_[camera.matrix[[0, 1, 0, 1], [0, 1, 2, 2]], distortion]


def replace_lens_parameters(camera: Camera, parameters: FloatArray) -> Camera:
    """Return a copy of `camera` with `parameters` in the order of `get_lens_parameters`."""
    fx, fy, cx, cy = parameters[:4]
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    distortion = camera.distortion if camera.wide_angle_lens else np.array(parameters[4:], float)
    return replace(camera, matrix=matrix, distortion=distortion)


def compute_projection_jacobian(camera: Camera, points: FloatArray) -> FloatArray:
    """Return the Jacobian of the pixels of `points`, shape (points, 3), in the camera's frame.

    Returns:
        Shape (2 * points, 15). The columns are a rotation (3) and a translation (3) of the points,
        and the parameters of `get_lens_parameters`.
    """
    arguments = points[:, None], np.zeros(3), np.zeros(3), camera.matrix, camera.distortion
    if camera.fisheye:
        jacobian = cv2.fisheye.projectPoints(*arguments)[1][:, np.r_[8:14, 0:4]]
    else:
        jacobian = cv2.projectPoints(*arguments)[1]
    return np.pad(jacobian[:, :10], [(0, 0), (0, 5)]) if camera.wide_angle_lens else jacobian


def linearize_lens_prior(camera: Camera) -> tuple[FloatArray, FloatArray]:
    """Linearize the prior on a camera's intrinsics.

    The prior matters only where the board constrains the lens weakly. It favors square pixels, a
    central principal point and moderate distortion. A barrier keeps the distortion invertible in
    image corners that the board did not reach.

    Returns:
        Residuals in standard deviations, and their Jacobian, shape (residuals, 9).
    """
    parameters, size = get_lens_parameters(camera), np.array(camera.size)
    # The rows select fy - fx, cx, cy and the five distortion coefficients.
    selection = np.eye(9)[1:]
    selection[0, 0] = -1
    means = np.r_[0, (size - 1) / 2, np.zeros(5)]
    sigmas = np.r_[0.003 * camera.focal_px, [0.03 * size.max()] * 2, 0.3, 0.3, 0.002, 0.002, 0.2]
    barrier = _compute_barrier_residuals(parameters, size)
    barrier_jacobian = np.zeros((len(barrier), 9))
    if barrier.any():
        for index, step in enumerate(_FINITE_DIFFERENCE_STEP * np.eye(9)):
            difference = _compute_barrier_residuals(parameters + step, size) - barrier
            barrier_jacobian[:, index] = difference / _FINITE_DIFFERENCE_STEP
    residuals = np.r_[(selection @ parameters - means) / sigmas, barrier]
    return residuals, np.r_[selection / sigmas[:, None], barrier_jacobian]


def _compute_barrier_residuals(parameters: FloatArray, size: FloatArray) -> FloatArray:
    """Penalize the radial derivative outside its bounds, at radii up to the image's corners."""
    fx, _, cx, cy, k1, k2, _, _, k3 = parameters
    max_radius = 1.02 * np.hypot(max(cx, size[0] - cx), max(cy, size[1] - cy)) / fx
    radii, step = np.linspace(0, 3 * max_radius, 200, retstep=True)
    derivative = 1 + radii**2 * (3 * k1 + radii**2 * (5 * k2 + radii**2 * 7 * k3))
    clipped = np.clip(derivative, MIN_RADIAL_DERIVATIVE, MAX_RADIAL_DERIVATIVE)
    distorted_radii = np.cumsum(clipped) * step
    violations = np.interp(np.linspace(0, max_radius, 12), distorted_radii, derivative - clipped)
    return np.square(violations / _BARRIER_SCALE)


def compute_round_trip_error_px(camera: Camera) -> float:
    """Return the largest error over the image when a pixel is undistorted and projected again."""
    pixels = np.stack(np.meshgrid(*(np.linspace(0, side - 1, 25) for side in camera.size)), -1)
    reprojected = replace(camera, camera_from_world=np.eye(4)).project(camera.compute_rays(pixels))
    return float(np.linalg.norm(reprojected - pixels, axis=-1).max())
