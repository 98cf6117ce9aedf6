"""Convolutional self-attention, and the transformer block around it."""

import importlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from yoloformer.config import ADDED_ATTENTIONS
from yoloformer.model import variants
from yoloformer.model.layers import ConvNormAct
from yoloformer.model.mish import Mish
from yoloformer.model.regularizers import shake
from yoloformer.model.spec import AttentionSpec

GATES = 3  # query, key, value


def _split(x: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    return x.split(widths, 1) if len(widths) > 1 else (x,)  # even a split in one copies its gradient


class FusedGates(nn.Module):
    """The query, key and value gates as one wide 1x1 unit and one grouped 3x3 convolution.

    Channels are ordered by branch, then gate, then head.
    """

    def __init__(self, width: int, spec: AttentionSpec, shake_shake: bool) -> None:
        super().__init__()
        self.spec = spec
        self.shake_shake = shake_shake
        self.gate_width = spec.gate_width(width)
        self.pointwise = ConvNormAct(width, spec.branches * GATES * self.gate_width, 1)
        spatial = spec.spatial_branches * GATES * self.gate_width
        groups = spec.spatial_branches * GATES * spec.heads
        self.spatial = nn.Conv2d(spatial, spatial, 3, padding=1, groups=groups, bias=False)
        # The value feeds only a norm, so it has no bias.
        self.query_key_bias = nn.Parameter(torch.zeros(spec.spatial_branches, 2 * self.gate_width))

    def forward(self, x: Tensor, shake_weights: Tensor | None = None) -> tuple[Tensor, ...]:
        """Query, key and value."""
        branch_width = GATES * self.gate_width
        plain_branches = self.spec.branches - self.spec.spatial_branches
        spatial, *plain = _split(self.pointwise(x), [self.spatial.in_channels] + [branch_width] * plain_branches)
        convolved = _split(self._convolve(spatial), [branch_width] * self.spec.spatial_branches)
        return self._merge((*convolved, *plain), shake_weights).chunk(GATES, 1)

    def _convolve(self, x: Tensor) -> Tensor:
        bias = functional.pad(self.query_key_bias, (0, self.gate_width)).flatten()
        return functional.conv2d(x, self.spatial.weight, bias, padding=1, groups=self.spatial.groups)

    def _merge(self, branches: tuple[Tensor, ...], shake_weights: Tensor | None) -> Tensor:
        if not self.shake_shake:
            return sum(branches[1:], branches[0])
        first, second, third = branches
        return first + (0.5 * (second + third) if shake_weights is None else shake(second, third, shake_weights))


class SelfAttention(nn.Module):
    """The paper's convolutional self-attention module (CSAM). Every product is element-wise."""

    def __init__(self, width: int, spec: AttentionSpec, shake_shake: bool = False) -> None:
        super().__init__()
        gate = spec.gate_width(width)
        self.gates = FusedGates(width, spec, shake_shake)
        self.value_norm: nn.Module = nn.BatchNorm2d(gate)
        self.activation = Mish()
        self.weigh = nn.Sigmoid()
        self.mix = ConvNormAct(gate, gate, 1)
        self.expand = ConvNormAct(gate, width, 3)
        nn.init.zeros_(self.expand.get_parameter("norm.weight"))

    def forward(self, x: Tensor, shake_weights: Tensor | None = None) -> Tensor:
        query, key, value = self.gates(x, shake_weights)
        value = value.contiguous(memory_format=torch.channels_last)  # a slice would take batch norm's slow path
        return x + self.expand(self.mix(self.activation(self.value_norm(value)) * self.weigh(query * key)))


AttentionMaker = Callable[[int], nn.Module]
"""From a block's width to its attention layer."""


def attention_maker(spec: AttentionSpec | None, shake_shake: bool = False) -> AttentionMaker | None:
    if spec is None:
        return None
    if spec.name in ADDED_ATTENTIONS:
        return importlib.import_module(f"{variants.__name__}.{spec.name}").Attention
    return partial(SelfAttention, spec=spec, shake_shake=shake_shake)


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
        normalized = self.attention_norm(x)
        if shake_weights is None:  # an added variant takes none
            x = x + self.attention(normalized)
        else:
            x = x + self.attention(normalized, shake_weights)
        return x + self.mlp_out(self.activation(self.mlp_in(self.mlp_norm(x))))
