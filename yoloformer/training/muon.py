"""Muon (Jordan et al., 2024): SGD with Nesterov momentum, whose step for each matrix is made orthogonal.

PyTorch's refuses convolution kernels. timm's takes them one at a time, which is several times the kernel launches, and
cannot skip a step on the device.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from yoloformer.support.torch_internals import foreach_add_, foreach_mul_

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


def orthogonalized(matrices: Tensor) -> Tensor:
    """The Newton-Schulz iteration: (n, rows, columns) matrices with every singular value moved close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Each kernel is a matrix with a row for each output channel. Weight decay is decoupled."""

    found_inf: Tensor
    """1 if the next step is to change nothing, or else 0; as for PyTorch's fused optimizers."""

    def __init__(
        self, kernels: list[Tensor], lr: float, momentum: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(kernels, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype
        self.found_inf = kernels[0].new_zeros(())
        by_shape = defaultdict(list)  # kernels of one shape share their matrix products
        for kernel in kernels:
            by_shape[kernel.shape].append(kernel)
        self.stacks = [(alike, torch.zeros_like(_stacked(alike))) for alike in by_shape.values()]
        for alike, momenta in self.stacks:
            for kernel, momentum_of_kernel in zip(alike, _unstacked(momenta), strict=True):
                self.state[kernel]["momentum"] = momentum_of_kernel

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        skipped = self.found_inf > 0
        taken = (~skipped).to(group["params"][0].dtype)
        pull = taken * (1 - group["momentum"])
        foreach_mul_(group["params"], 1 - taken * (group["lr"] * group["weight_decay"]))
        for kernels, momenta in self.stacks:
            gradients = _stacked([kernel.grad for kernel in kernels]).masked_fill_(skipped, 0)
            momenta.lerp_(gradients, pull)
            matrices = gradients.lerp_(momenta, group["momentum"]).masked_fill_(skipped, 0).flatten(2)
            steps = orthogonalized(matrices.to(self.dtype)).to(momenta.dtype).contiguous().view_as(momenta)
            scale = max(1, matrices.shape[1] / matrices.shape[2]) ** 0.5
            foreach_add_(kernels, _unstacked(steps), alpha=-group["lr"] * scale)


def _stacked(kernels: list[Any]) -> Tensor:
    """(kernels, outputs, height, width, inputs): channels-last, which is how they lie in memory."""
    return torch.stack([kernel.permute(0, 2, 3, 1) for kernel in kernels])


def _unstacked(stack: Tensor) -> tuple[Tensor, ...]:
    return stack.permute(0, 1, 4, 2, 3).unbind()
