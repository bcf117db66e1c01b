"""Tests of Muon's orthogonalization."""

import torch

from sfp_models.training.muon import orthogonalize_matrices


def test_padded_batch_gives_each_matrix_singular_values_near_one():
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.randn(shape, generator=generator) for shape in ((4, 27), (16, 36), (8, 72))]
    separate, batched = (orthogonalize_matrices(matrices, as_batch=flag) for flag in (False, True))
    torch.testing.assert_close(batched, separate, atol=1e-4, rtol=0)
    for matrix in batched:
        assert (torch.linalg.svdvals(matrix) - 1).abs().max() < 0.35
