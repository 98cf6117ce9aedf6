"""Convolutional self-attention, and the transformer block around it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from yoloformer.model import variants
from yoloformer.model.layers import ConvUnit
from yoloformer.model.mish import Mish
from yoloformer.model.regularizers import shake

GATES = 3  # query, key, value


@dataclass(frozen=True)
class Variant:
    heads: int
    """Parts that a branch is split into by channel, each with a 3x3 convolution of its own."""
    branches: int
    """Parallel 1x1 units, which are summed."""
    spatial_branches: int
    """How many of the branches end in a 3x3 convolution."""


VARIANTS = {
    "sh": Variant(heads=1, branches=1, spatial_branches=1),
    "mh": Variant(heads=4, branches=1, spatial_branches=1),
    "mb": Variant(heads=1, branches=3, spatial_branches=1),
    "mhmb": Variant(heads=4, branches=3, spatial_branches=3),
}


@dataclass(frozen=True)
class AttentionSpec:
    variant: Variant
    gate_ratio: float = 0.5
    shake_shake: bool = False

    def gate_width(self, width: int) -> int:
        heads = self.variant.heads
        return max(1, round(width * self.gate_ratio / heads)) * heads


def _split(x: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    return x.split(widths, 1) if len(widths) > 1 else (x,)  # even a split in one copies its gradient


class FusedGates(nn.Module):
    """The query, key and value gates as one wide 1x1 unit and one grouped 3x3 convolution.

    Channels are ordered by branch, then gate, then head.
    """

    def __init__(self, width: int, spec: AttentionSpec) -> None:
        super().__init__()
        variant, gate = spec.variant, spec.gate_width(width)
        self.variant, self.shake_shake = variant, spec.shake_shake
        self.pointwise = ConvUnit(width, variant.branches * GATES * gate, 1)
        spatial = variant.spatial_branches * GATES * gate
        groups = variant.spatial_branches * GATES * variant.heads
        self.spatial = nn.Conv2d(spatial, spatial, 3, padding=1, groups=groups, bias=False)
        # The value feeds only a norm, so it has no bias.
        self.query_key_bias = nn.Parameter(torch.zeros(variant.spatial_branches, 2 * gate))
        self.gate = gate

    def forward(self, x: Tensor, shake_weights: Tensor | None = None) -> tuple[Tensor, ...]:
        """Query, key and value."""
        x = self.pointwise(x)
        plain_branches = self.variant.branches - self.variant.spatial_branches
        spatial, *plain = _split(x, [self.spatial.in_channels] + [GATES * self.gate] * plain_branches)
        branches = (*_split(self._convolve(spatial), [GATES * self.gate] * self.variant.spatial_branches), *plain)
        return self._merge(branches, shake_weights).chunk(GATES, 1)

    def _convolve(self, x: Tensor) -> Tensor:
        bias = functional.pad(self.query_key_bias, (0, self.gate)).flatten()
        return functional.conv2d(x, self.spatial.weight, bias, padding=1, groups=self.spatial.groups)

    def _merge(self, branches: tuple[Tensor, ...], shake_weights: Tensor | None) -> Tensor:
        if not self.shake_shake:
            return sum(branches[1:], branches[0])
        first, second, third = branches
        return first + (0.5 * (second + third) if shake_weights is None else shake(second, third, shake_weights))


class SelfAttention(nn.Module):
    """The paper's CSAM. Every product is element-wise."""

    def __init__(self, width: int, spec: AttentionSpec) -> None:
        super().__init__()
        gate = spec.gate_width(width)
        self.gates = FusedGates(width, spec)
        self.value_norm: nn.Module = nn.BatchNorm2d(gate)
        self.activation = Mish()
        self.weigh = nn.Sigmoid()
        self.mix = ConvUnit(gate, gate, 1)
        self.expand = ConvUnit(gate, width, 3)
        nn.init.zeros_(self.expand.get_parameter("norm.weight"))

    def forward(self, x: Tensor, shake_weights: Tensor | None = None) -> Tensor:
        query, key, value = self.gates(x, shake_weights)
        value = value.contiguous(memory_format=torch.channels_last)  # a slice would take batch norm's slow path
        return x + self.expand(self.mix(self.activation(self.value_norm(value)) * self.weigh(query * key)))


AttentionMaker = Callable[[int], nn.Module]
"""From a block's width to its attention layer."""


def attention_maker(name: str, gate_ratio: float = 0.5, shake_shake: bool = False) -> AttentionMaker | None:
    if name in variants.ADDED:
        return importlib.import_module(f"{variants.__name__}.{name}").Attention
    return (
        None if name == "none" else partial(SelfAttention, spec=AttentionSpec(VARIANTS[name], gate_ratio, shake_shake))
    )


class TransformerBlock(nn.Module):
    """Starts as a per-channel scaling of its input, so that a deep stack of them loses no features."""

    def __init__(self, width: int, attention: AttentionMaker) -> None:
        super().__init__()
        self.entry = nn.Conv2d(width, width, 1)
        self.attention_norm: nn.Module = nn.BatchNorm2d(width)
        self.attention = attention(width)
        self.mlp_norm: nn.Module = nn.BatchNorm2d(width)
        self.mlp_in = nn.Conv2d(width, width, 1)
        self.activation = Mish()
        self.mlp_out = nn.Conv2d(width, width, 1)
        for parameter in (*self.entry.parameters(), *self.mlp_out.parameters()):
            nn.init.zeros_(parameter)
        nn.init.dirac_(self.entry.weight)

    def forward(self, x: Tensor, shake_weights: Tensor | None = None) -> Tensor:
        x = self.entry(x)
        x = x + self.attention(self.attention_norm(x), *([] if shake_weights is None else [shake_weights]))
        return x + self.mlp_out(self.activation(self.mlp_in(self.mlp_norm(x))))
