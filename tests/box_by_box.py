"""The attention gates as the paper draws them, one layer per box: the reference for the fused version."""

import copy

import torch
from torch import nn

from yoloformer.model.attention import GATES, SelfAttention
from yoloformer.model.layers import ConvNormAct


class Shake(torch.autograd.Function):
    @staticmethod
    def forward(ctx, second, third, forward_weight, backward_weight):
        ctx.save_for_backward(backward_weight)
        return forward_weight * second + (1 - forward_weight) * third

    @staticmethod
    def backward(ctx, gradient):
        (weight,) = ctx.saved_tensors
        return weight * gradient, (1 - weight) * gradient, None, None


class Branch(nn.Module):
    def __init__(self, width, gate, heads, bias):
        super().__init__()
        self.unit = ConvNormAct(width, gate, 1)
        self.heads = nn.ModuleList(nn.Conv2d(gate // heads, gate // heads, 3, 1, 1, bias=bias) for _ in range(heads))

    def forward(self, x):
        x = self.unit(x)
        if len(self.heads) < 2:
            return self.heads[0](x) if self.heads else x
        return torch.cat([head(part) for head, part in zip(self.heads, x.chunk(len(self.heads), 1), strict=True)], 1)


class SeparateGates(nn.Module):
    """Holds a copy of the weights of `fused`."""

    def __init__(self, fused):
        super().__init__()
        variant = fused.spec
        width = fused.pointwise.conv.in_channels
        self.shake_shake = fused.shake_shake
        self.gate = fused.gate_width
        self.gates = nn.ModuleList(
            nn.ModuleList(
                Branch(
                    width, fused.gate_width, variant.heads if branch < variant.spatial_branches else 0, bias=gate < 2
                )
                for branch in range(variant.branches)
            )
            for gate in range(GATES)
        ).to(fused.query_key_bias.dtype)
        with torch.no_grad():
            for mine, theirs, part in self.counterparts(fused):
                mine.copy_(theirs[part])

    def counterparts(self, fused):
        """Each of these tensors, the fused tensor that holds it, and where."""
        for gate, branches in enumerate(self.gates):
            for index, branch in enumerate(branches):
                start = (index * GATES + gate) * self.gate
                part = slice(start, start + self.gate)
                yield branch.unit.conv.weight, fused.pointwise.conv.weight, part
                for name in ("weight", "bias", "running_mean", "running_var"):
                    yield getattr(branch.unit.norm, name), getattr(fused.pointwise.norm, name), part
                for number, head in enumerate(branch.heads):
                    low = number * head.out_channels
                    high = (number + 1) * head.out_channels
                    yield head.weight, fused.spatial.weight, slice(start + low, start + high)
                    if head.bias is not None:
                        offset = gate * self.gate
                        yield head.bias, fused.query_key_bias, (index, slice(offset + low, offset + high))

    def forward(self, x, shake_weights=None):
        outputs = []
        for gate, branches in enumerate(self.gates):
            first, *others = (branch(x) for branch in branches)
            if self.shake_shake and shake_weights is not None:
                others = [Shake.apply(*others, *shake_weights[:, :, gate, None, None, None].to(x.dtype).unbind(1))]
            elif self.shake_shake:
                others = [0.5 * other for other in others]
            outputs.append(sum(others, first))
        return outputs


def box_by_box(module):
    """A copy of `module` in which every gate stands alone."""
    module = copy.deepcopy(module)
    for attention in [m for m in module.modules() if isinstance(m, SelfAttention)]:
        attention.gates = SeparateGates(attention.gates).to(memory_format=torch.channels_last)
    return module
