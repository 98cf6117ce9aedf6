"""Mish, which PyTorch's CPU kernels make the larger part of a small model's training step."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

LINEAR_ABOVE = 20  # Mish is the identity there, to float32's precision, and the square of exp() is still finite


class Kernels(NamedTuple):
    value: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor, Tensor], Tensor]


def _value(x: Tensor) -> Tensor:
    """With one exponential in place of three transcendental functions. It pays only when compiled."""
    wide = x.float()
    e = wide.clamp(max=LINEAR_ABOVE).exp()
    n = e * (e + 2)
    return (wide * (n / (n + 2))).to(x.dtype)


def _gradient(outer: Tensor, x: Tensor) -> Tensor:
    wide = x.float()
    e = wide.clamp(max=LINEAR_ABOVE).exp()
    n = e * (e + 2)
    inverse = 1 / (n + 2)
    return (outer * (n * inverse + 4 * wide * (e * inverse) * ((e + 1) * inverse))).to(x.dtype)


STOCK = Kernels(functional.mish, torch.ops.aten.mish_backward)


@cache
def _compiled() -> Kernels:
    return Kernels(torch.compile(_value, dynamic=True), torch.compile(_gradient, dynamic=True))


def _flat(x: Tensor) -> Tensor:
    """One dimension, so that one compiled kernel serves every layer, and a slice of channels is still vectorized."""
    return x.permute(0, 2, 3, 1).reshape(-1).detach()


def _shaped_like(flat: Tensor, x: Tensor) -> Tensor:
    images, channels, height, width = x.shape
    return flat.view(images, height, width, channels).permute(0, 3, 1, 2)


class _FlatMish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernels = kernels
        with torch.autocast("cpu", enabled=False):  # a change of autocast state would compile the kernel again
            return _shaped_like(kernels.value(_flat(x)), x)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return _shaped_like(ctx.kernels.gradient(_flat(outer), _flat(x)), x), None


class Mish(nn.Module):
    compiled = False

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.is_cpu:
            return _FlatMish.apply(x, _compiled() if self.compiled else STOCK)
        return functional.mish(x)


def compile_mish(network: nn.Module, dtype: torch.dtype) -> None:
    """Makes `network` train with compiled kernels on the CPU. This needs a C++ compiler, and is cached on disk."""
    # The first call fixes whether the kernel uses threads, so it must look like a large layer.
    sample = torch.zeros(4, 16, 128, 128, dtype=dtype, requires_grad=True)
    _FlatMish.apply(sample, _compiled()).backward(torch.ones_like(sample))
    for module in network.modules():
        if isinstance(module, Mish):
            module.compiled = True
