"""SyncBatchNorm: batch norm over a micro-batch that several workers share, optionally fused with Mish.

PyTorch's own refuses CPUs, and reads a count on the host in every layer, so that it cannot be compiled. It runs on CUDA
in eager, where its kernels are the quicker, and so it is also what ours must equal before a run compiles it.
One worker on a CPU uses the fused form too, since plain batch norm is not vectorized there for layers of few channels.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from yoloformer.model import mish
from yoloformer.model.layers import ConvNormAct
from yoloformer.training.distributed import ProcessGroup
from yoloformer.training.norm import AdoptedBatchNorm

MIN_WIDTH = 32  # values side by side that fill a CPU's vectors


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
    options = {"cpp.vec_isa_ok": True}  # trying out each instruction set would be a third of the wait
    kernels: list[Any] = list(WITH_MISH)
    return Kernels(*(torch.compile(kernel, dynamic=True, options=dict(options)) for kernel in kernels))


def _pixels_abreast(x: Tensor) -> int:
    return math.gcd(x.shape[3], max(1, MIN_WIDTH // x.shape[1])) if x.is_cpu else 1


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


def _spread(values: Tensor, x: Tensor) -> Tensor:
    """Per-channel values, as wide as a row of `_rows(x)`."""
    abreast = _pixels_abreast(x)
    return values.repeat(abreast) if abreast > 1 else values


class _Normalize(torch.autograd.Function):
    """`mean` and `var` are those of all workers' `x`, whose gradient includes the way through them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, norm: "SyncBatchNorm"
    ) -> Tensor:
        inverse_std = (var + norm.eps).rsqrt()
        scale = weight * inverse_std
        shift = bias - mean * scale
        ctx.save_for_backward(x, mean, scale, shift, inverse_std)
        ctx.norm = norm
        return _shaped_like(norm.kernels.output(_rows(x), _spread(scale, x), _spread(shift, x)), x)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        x, mean, scale, shift, inverse_std = ctx.saved_tensors
        rows = _rows(x)
        norm = ctx.norm
        inner = norm.kernels.through_activation(_rows(outer), rows, _spread(scale, x), _spread(shift, x))
        sums = norm.kernels.sums(inner, rows, _spread(mean, x))
        bias_gradient = _per_channel(sums[0], x)
        weight_gradient = _per_channel(sums[1], x) * inverse_std
        # Every worker's input moved the shared statistics, so every worker's loss reaches it.
        along, across = norm.group.all_reduce(torch.stack([weight_gradient, bias_gradient])) / norm.count(x)
        slope = -along * inverse_std * scale
        offset = -across * scale - mean * slope
        gradient = norm.kernels.input_gradient(inner, rows, *(_spread(part, x) for part in (scale, slope, offset)))
        return _shaped_like(gradient, x), weight_gradient, bias_gradient, None, None, None


class SyncBatchNorm(AdoptedBatchNorm):
    """Synchronized batch norm (SyncBN; Peng et al., 2018, "MegDet").

    The workers of `group` hold `images` between them, in any shares. Each gets the output, the input's gradient and the
    running statistics that stock batch norm would give on all of them together. The gradients of the weight and the
    bias cover a worker's own images, for DDP to add up. It costs an all-reduce forward and one backward, so every
    worker of `group` must make the same calls.
    """

    def __init__(self, norm: nn.BatchNorm2d, group: ProcessGroup, images: int, with_mish: bool = False) -> None:
        super().__init__(norm)
        self.group = group
        self.images = images
        self.with_mish = with_mish
        self.kernels = _compiled_with_mish() if with_mish else PLAIN
        # A method, since a child module would put the tensors that it shares into the state a second time.
        self.stock_forward = nn.SyncBatchNorm.convert_sync_batchnorm(norm, group.handle).forward

    def count(self, x: Tensor) -> int:
        return self.images * x.shape[2] * x.shape[3]

    def normalize(self, x: Tensor) -> Tensor:
        if x.is_cuda and not torch.compiler.is_compiling():
            return self.stock_forward(x)
        with torch.autocast(x.device.type, enabled=False):  # a change of autocast state would compile again
            mean, var = self._statistics(x.detach())
            return _Normalize.apply(x, self.weight, self.bias, mean, var, self)

    def normalize_by_running_statistics(self, x: Tensor) -> Tensor:
        x = super().normalize_by_running_statistics(x)
        return functional.mish(x) if self.with_mish else x

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # Around the running mean, and summed in float64, since the variance is a difference.
        rows = _rows(x)
        count = self.count(x)
        pivot = self.running_mean
        sums = self.kernels.sums(rows, rows.detach(), _spread(pivot, x))
        total = _per_channel(sums[0], x).double()
        # The pivot must drop out before the all-reduce. A compiled backward pass computes again whatever follows that,
        # and would read the running mean after its update.
        squares = _per_channel(sums[1], x).double() + pivot * total
        mean, mean_square = self.group.all_reduce(torch.stack([total, squares])) / count
        var = (mean_square - mean * mean).clamp(min=0)
        mean = mean.to(pivot.dtype)
        var = var.to(pivot.dtype)
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(var * (count / (count - 1)), self.momentum)
        return mean, var


def fuse_norms_with_mish(
    network: nn.Module, group: ProcessGroup, images: int, dtype: torch.dtype, undo: ExitStack
) -> None:
    """For the CPU. This needs a C++ compiler, and is cached on disk."""
    # The first call fixes whether a kernel uses threads, so it must look like a large layer.
    sample = torch.zeros(6, 16, 96, 128, dtype=dtype, requires_grad=True)
    alone = SyncBatchNorm(nn.BatchNorm2d(16), ProcessGroup(group.device, group.cores), len(sample), with_mish=True)
    alone(sample).backward(torch.ones_like(sample))
    for unit in list(network.modules()):
        if isinstance(unit, ConvNormAct) and isinstance(unit.activation, mish.Mish):
            assert isinstance(unit.norm, nn.BatchNorm2d)
            undo.callback(unit.add_module, "norm", unit.norm)
            undo.callback(unit.add_module, "activation", unit.activation)
            unit.norm = SyncBatchNorm(unit.norm, group, images, with_mish=True)
            unit.activation = nn.Identity()
