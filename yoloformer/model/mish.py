"""Mish, which PyTorch's CPU kernels make the larger part of a small model's training step."""

import torch
from torch import Tensor, nn
from torch.nn import functional

LINEAR_ABOVE = 20  # Mish is the identity there, to float32's precision, and the square of exp() is still finite


def value(x: Tensor) -> Tensor:
    """With one exponential in place of three transcendental functions. It pays only when compiled."""
    e = x.clamp(max=LINEAR_ABOVE).exp()
    n = e * (e + 2)
    return x * (n / (n + 2))


def gradient(outer: Tensor, x: Tensor) -> Tensor:
    e = x.clamp(max=LINEAR_ABOVE).exp()
    n = e * (e + 2)
    inverse = 1 / (n + 2)
    return outer * (n * inverse + 4 * x * (e * inverse) * ((e + 1) * inverse))


class SigmoidMish(nn.Module):
    """For float32 inference on a CPU, where PyTorch's and ONNX Runtime's own Mish are several times slower."""

    def forward(self, x: Tensor) -> Tensor:
        negated = -x
        s = negated.sigmoid()
        return negated.addcdiv_(x, s.mul_(s).add_(1), value=2)  # tanh(softplus(x)) is 2 / (1 + s²) - 1


class Mish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = functional.mish(x)
        # The gradient from a concatenation is a slice, which is not vectorized.
        if x.requires_grad and x.is_cpu and not torch.compiler.is_compiling():
            x.register_hook(lambda outer: outer.contiguous(memory_format=torch.channels_last))
        return x
