"""Batch norm whose statistics, and their gradients, cover all workers. PyTorch's own refuses CPUs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from yoloformer.training.team import Team

SPATIAL = (0, 2, 3)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(1, -1, 1, 1)


class _Normalize(torch.autograd.Function):
    """Batch norm, given statistics that were taken over `count` values on all workers."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        var: Tensor,
        count: Tensor,
        eps: float,
        team: Team,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var, count)
        ctx.eps, ctx.team = eps, team
        return functional.batch_norm(x, mean, var, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var, count = ctx.saved_tensors
        inverse_std = (var + ctx.eps).rsqrt()
        wide = outer.to(weight.dtype)
        normalized = (x - _per_channel(mean, wide)) * _per_channel(inverse_std, wide)
        weight_gradient, bias_gradient = (wide * normalized).sum(SPATIAL), wide.sum(SPATIAL)
        # Every worker's input moved the shared statistics, so every worker's loss reaches it.
        along, across = ctx.team.sum(torch.stack([weight_gradient, bias_gradient])) / count
        centred = torch.addcmul(wide - _per_channel(across, wide), normalized, _per_channel(-along, wide))
        gradient = centred * _per_channel(weight * inverse_std, wide)
        return gradient.to(x.dtype), weight_gradient, bias_gradient, None, None, None, None, None


class SyncNorm(nn.BatchNorm2d):
    """Takes over the parameters and buffers of `norm`, under the same names."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, norm: nn.BatchNorm2d, team: Team) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum)
        self.load_state_dict(norm.state_dict(), strict=False, assign=True)
        self.team = team
        # timm keeps a dropout and an activation inside its norm layers.
        for name, layer in norm.named_children():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        x = self._normalize(x) if self.training else super().forward(x)
        for layer in self.children():
            x = layer(x)
        return x

    def _normalize(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            var, mean = (part.double() for part in torch.var_mean(x.to(self.weight.dtype), SPATIAL, correction=0))
            # Sums, since workers may hold different numbers of images; in float64, since the variance is a difference.
            sums = torch.stack([torch.ones_like(mean), mean, var + mean * mean]) * (x.numel() // x.shape[1])
            count, total, squares = self.team.sum(sums)
            mean = total / count
            var = (squares / count - mean * mean).clamp(min=0)
            mean, var, count = (part.to(self.weight.dtype) for part in (mean, var, count))
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(var * count / (count - 1), self.momentum)
            self.num_batches_tracked += 1
        return _Normalize.apply(x, self.weight, self.bias, mean, var, count, self.eps, self.team)


def synchronize_norms(network: nn.Module, team: Team) -> None:
    """Call this before making an optimizer. One worker keeps plain batch norm."""
    if team.size == 1:
        return
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                parent.add_module(name, SyncNorm(child, team))
