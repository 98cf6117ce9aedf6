"""Muon: momentum whose step is made orthogonal. PyTorch's own refuses convolution kernels."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


def orthogonalized(matrices: Tensor) -> Tensor:
    """(n, rows, columns) with every singular value moved close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    def __init__(
        self, kernels: Iterable[Tensor], lr: float, momentum: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(kernels, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)  # kernels of one shape share their matrix products
        for kernel in group["params"]:
            by_shape[kernel.shape].append(kernel)
            if kernel not in self.state:
                self.state[kernel]["momentum"] = torch.zeros_like(kernel)
        for (outputs, inputs, height, width), kernels in by_shape.items():
            gradients, momenta = [k.grad for k in kernels], [self.state[k]["momentum"] for k in kernels]
            torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
            lookahead = torch._foreach_lerp(gradients, momenta, group["momentum"])
            # Flattened in channels-last order, which is how the kernels lie in memory.
            matrices = torch.stack([step.permute(0, 2, 3, 1) for step in lookahead]).flatten(2).to(self.dtype)
            steps = orthogonalized(matrices).to(kernels[0].dtype).unflatten(2, (height, width, inputs))
            torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
            scale = max(1, outputs / (inputs * height * width)) ** 0.5
            torch._foreach_add_(kernels, steps.permute(0, 1, 4, 2, 3).unbind(), alpha=-group["lr"] * scale)
