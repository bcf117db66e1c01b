"""The Muon optimizer (Jordan et al. 2024) for convolution kernels.

`torch.optim.Muon` is not used because it always orthogonalizes in bfloat16, as timm's Muon does.
That would override `--full-precision`, and on a CPU without bfloat16 instructions a step for the
default body network is ten times slower. It also accepts only 2D parameters, and a channels-last
kernel has no 2D view in the same element order.
"""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATION_COUNT = 5
_MOMENTUM = 0.9


class MuonAdamW(torch.optim.AdamW):
    """Applies Muon to convolution kernels larger than 1x1, and AdamW to all other parameters.

    Args:
        parameters: All parameters of the network, as one group.
        lr: The learning rate of both algorithms.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, lr, betas=(0.9, 0.99), weight_decay=0.02, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update all parameters. The kernels' gradients are cleared, so that AdamW skips them."""
        (group,) = self.param_groups
        kernels = [
            parameter
            for parameter in group["params"]
            if parameter.ndim == 4 and parameter.shape[-1] > 1 and parameter.grad is not None
        ]
        if kernels:
            self._update_kernels(kernels, group["lr"], group["weight_decay"])
        return super().step(closure)

    def _update_kernels(self, kernels: list[Tensor], rate: float, weight_decay: float) -> None:
        gradients, momenta = [], []
        for kernel in kernels:
            state = self.state[kernel]
            if not state:
                # AdamW expects a step count in every state that it loads.
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
            gradients.append(cast(Tensor, kernel.grad))
            momenta.append(state["momentum"])
            kernel.grad = None
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        torch._foreach_mul_(kernels, 1 - rate * weight_decay)
        # In this order of the axes, a channels-last kernel flattens without a copy.
        matrices = [gradient.permute(0, 2, 3, 1).flatten(1) for gradient in gradients]
        updates = orthogonalize_matrices(matrices, as_batch=kernels[0].is_cuda)
        for kernel, update in zip(kernels, updates, strict=True):
            # This scale matches the RMS of AdamW's updates, so that one learning rate serves both.
            step_size = rate * max(update.shape) ** 0.5 / 5
            channels_last = kernel.permute(0, 2, 3, 1)
            channels_last.sub_(update.view(channels_last.shape), alpha=step_size)


def orthogonalize_matrices(matrices: Sequence[Tensor], *, as_batch: bool) -> list[Tensor]:
    """Bring every singular value of each matrix near 1 by Newton-Schulz iteration.

    Args:
        matrices: Matrices of any shapes.
        as_batch: Whether to pad them with zeros to one shape, which does not change the result.
            A GPU multiplies the padding in less time than launching each matrix's products takes.
    """
    if not as_batch:
        return [_orthogonalize_batch(matrix[None])[0] for matrix in matrices]
    row_counts, column_counts = zip(*(matrix.shape for matrix in matrices), strict=True)
    padded = matrices[0].new_zeros(len(matrices), max(row_counts), max(column_counts))
    blocks = [
        (index, slice(len(matrix)), slice(matrix.shape[1])) for index, matrix in enumerate(matrices)
    ]
    for block, matrix in zip(blocks, matrices, strict=True):
        padded[block] = matrix
    padded = _orthogonalize_batch(padded)
    return [padded[block] for block in blocks]


def _orthogonalize_batch(matrices: Tensor) -> Tensor:
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(_NEWTON_SCHULZ_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
