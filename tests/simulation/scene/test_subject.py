"""The clothing and surface detail of simulated subjects."""

import numpy as np
import pytest

from simulation.scene.subject import generate_subject


@pytest.mark.parametrize("seed", range(3))
def test_clothing_is_5_to_25_mm_thick_and_the_body_is_outside_the_shape_space(seed):
    subject = generate_subject(seed)
    is_clothed = subject.appearance.wrinkles_m.any(axis=1)
    assert 0.35 < is_clothed.mean() < 0.7
    for phase in (0, 1, 4):
        offsets_m = subject.appearance.compute_offsets_m(phase)[is_clothed]
        assert 0.005 - 1e-9 <= offsets_m.min() < offsets_m.max() - 0.008 <= 0.017 + 1e-9
    body = subject.body
    shape_basis = body.model.shape_dirs.reshape(-1, 10)
    squared_residual = np.linalg.lstsq(shape_basis, (body.vertices - body.model.template).ravel())[
        1
    ]
    assert np.sqrt(squared_residual / len(body.vertices)) > 0.0015
