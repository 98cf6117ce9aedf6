"""Batch norm for training: its statistics cover all workers, and on a CPU it can be compiled together with Mish.

PyTorch's synchronized norm refuses CPUs, and its plain one is not vectorized on layers of few channels.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yoloformer.model import mish
from yoloformer.model.layers import ConvUnit
from yoloformer.training.team import Team

LEAST_WIDTH = 32  # values side by side that fill a CPU's vectors


def _sums(factor: Tensor, x: Tensor, pivot: Tensor) -> tuple[Tensor, Tensor]:
    wide = factor.to(pivot.dtype)
    return wide.sum(1), (wide * (x - pivot)).sum(1)


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, x, scale).to(x.dtype)


def _affine_mish(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return mish.value(torch.addcmul(shift, x, scale)).to(x.dtype)


def _through_mish(outer: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return mish.gradient(outer, torch.addcmul(shift, x, scale)).to(x.dtype)


def _input_gradient(inner: Tensor, x: Tensor, scale: Tensor, slope: Tensor, offset: Tensor) -> Tensor:
    return torch.addcmul(torch.addcmul(offset, x, slope), inner, scale).to(x.dtype)


class Kernels(NamedTuple):
    sums: Callable[..., tuple[Tensor, Tensor]]
    output: Callable[..., Tensor]
    through_activation: Callable[..., Tensor]
    input_gradient: Callable[..., Tensor]


PLAIN = Kernels(_sums, _affine, lambda outer, *_: outer, _input_gradient)
WITH_MISH = Kernels(_sums, _affine_mish, _through_mish, _input_gradient)


@cache
def _compiled_with_mish() -> Kernels:
    from torch._inductor import config

    config.cpp.vec_isa_ok = True  # trying out each instruction set would be a third of the wait
    kernels: list[Any] = list(WITH_MISH)
    return Kernels(*(torch.compile(kernel, dynamic=True) for kernel in kernels))


def _pixels_abreast(x: Tensor) -> int:
    return math.gcd(x.shape[3], max(1, LEAST_WIDTH // x.shape[1]))


def _rows(x: Tensor) -> Tensor:
    """As the kernels see a layer: (rows of all images, groups of pixels, the channels of a group's pixels)."""
    images, channels, height, _ = x.shape
    return x.permute(0, 2, 3, 1).contiguous().view(images * height, -1, _pixels_abreast(x) * channels).detach()


def _shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    images, channels, height, width = x.shape
    # Detached, or autograd would forbid an in-place activation on this view.
    return rows.reshape(images, height, width, channels).permute(0, 3, 1, 2).detach()


def _per_channel(sums: Tensor, x: Tensor) -> Tensor:
    return sums.sum(0).view(-1, x.shape[1]).sum(0)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: "TeamNorm") -> Tensor:
        rows, abreast = _rows(x), _pixels_abreast(x)
        with torch.autocast(x.device.type, enabled=False):  # a change of autocast state would compile again
            # Around the running mean, and summed in float64, since the variance is a difference.
            pivot = norm.running_mean
            sums = [_per_channel(part, x) for part in norm.kernels.sums(rows, rows.detach(), pivot.repeat(abreast))]
            own_count = torch.full_like(sums[0], x.numel() // x.shape[1])
            count, total, products = norm.team.sum(torch.stack([own_count, *sums]).double())
            mean = total / count
            var = (products / count - mean * (mean - pivot)).clamp(min=0)
            count, mean, var = (part.to(weight.dtype) for part in (count, mean, var))
            inverse_std = (var + norm.eps).rsqrt()
            scale = weight * inverse_std
            shift = bias - mean * scale
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(var * count / (count - 1), norm.momentum)
            norm.num_batches_tracked += 1
            ctx.save_for_backward(x, mean, scale, shift, inverse_std, count)
            ctx.norm = norm
            return _shaped_like(norm.kernels.output(rows, scale.repeat(abreast), shift.repeat(abreast)), x)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, mean, scale, shift, inverse_std, count = ctx.saved_tensors
        rows, abreast, kernels = _rows(x), _pixels_abreast(x), ctx.norm.kernels
        inner = kernels.through_activation(_rows(outer), rows, scale.repeat(abreast), shift.repeat(abreast))
        sums = kernels.sums(inner, rows, mean.repeat(abreast))
        bias_gradient, weight_gradient = _per_channel(sums[0], x), _per_channel(sums[1], x) * inverse_std
        # Every worker's input moved the shared statistics, so every worker's loss reaches it.
        along, across = ctx.norm.team.sum(torch.stack([weight_gradient, bias_gradient])) / count
        slope = -along * inverse_std * scale
        offset = -across * scale - mean * slope
        gradient = kernels.input_gradient(inner, rows, *(p.repeat(abreast) for p in (scale, slope, offset)))
        return _shaped_like(gradient, x), weight_gradient, bias_gradient, None


class TeamNorm(nn.BatchNorm2d):
    """Takes over the parameters and buffers of `norm`, under the same names."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, norm: nn.BatchNorm2d, team: Team, kernels: Kernels = PLAIN) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum)
        for name, tensor in (*norm.named_parameters(), *norm.named_buffers()):
            setattr(self, name, tensor)
        self.team, self.kernels = team, kernels

    def forward(self, x: Tensor) -> Tensor:
        """For training only: the weights that are scored belong to a network of stock layers."""
        return _Normalize.apply(x, self.weight, self.bias, self)


def synchronize_norms(network: nn.Module, team: Team) -> None:
    """One worker keeps plain batch norm, and so does a norm with fixed statistics."""
    if team.size == 1:
        return
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d) and child.training:
                parent.add_module(name, TeamNorm(child, team))


def compile_norms_with_mish(network: nn.Module, team: Team, dtype: torch.dtype) -> None:
    """For the CPU. This needs a C++ compiler, and is cached on disk."""
    kernels = _compiled_with_mish()
    # The first call fixes whether a kernel uses threads, so it must look like a large layer.
    sample = torch.zeros(6, 16, 96, 128, dtype=dtype, requires_grad=True)
    TeamNorm(nn.BatchNorm2d(16), Team(team.device, team.cores), kernels)(sample).backward(torch.ones_like(sample))
    for unit in list(network.modules()):
        if isinstance(unit, ConvUnit) and isinstance(unit.activation, mish.Mish):
            assert isinstance(unit.norm, nn.BatchNorm2d)
            unit.norm, unit.activation = TeamNorm(unit.norm, team, kernels), nn.Identity()
