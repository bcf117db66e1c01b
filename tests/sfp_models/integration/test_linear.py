"""Tests of the linear baseline."""

import numpy as np

from polarrig import polarization
from polarrig.geometry.transforms import normalize_vectors
from sfp_models.evaluation.metrics import compute_angular_error_deg
from sfp_models.integration.linear import estimate_normals_linearly


def test_linear_method_recovers_a_lambertian_sphere():
    x, y = np.meshgrid(*[np.linspace(-1, 1, 48)] * 2)
    mask = x**2 + y**2 < 0.9
    normals = np.dstack([x, y, -np.sqrt(np.abs(1 - x**2 - y**2))]) * mask[..., None]
    shading = 0.8 * (normals @ normalize_vectors(np.array([0.2, -0.1, -1]))).clip(0)
    channels = polarization.compute_reflected_channels(normals, np.array([0, 0, 1.0]), shading)
    assert compute_angular_error_deg(estimate_normals_linearly(channels, mask), normals) < 5
