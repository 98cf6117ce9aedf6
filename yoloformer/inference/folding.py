"""Folding a trained network's norms into the convolutions beside them."""

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from yoloformer.model.attention import SelfAttention, TransformerBlock
from yoloformer.model.layers import ConvNormAct
from yoloformer.model.mish import Mish, SigmoidMish
from yoloformer.model.network import YoloFormer


class Affine(nn.Module):
    """A norm with fixed statistics, where no one convolution can take it in."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        assert isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.register_buffer("scale", scale.view(1, -1, 1, 1))
        self.register_buffer("shift", (norm.bias - norm.running_mean * scale).view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


@torch.no_grad()
def fold_norms(network: YoloFormer, sigmoid_mish: bool = False) -> YoloFormer:
    """In place. The result computes the same, and can no longer be trained or saved."""
    for module in list(network.modules()):
        if sigmoid_mish and isinstance(getattr(module, "activation", None), Mish):
            module.activation = SigmoidMish()
        if isinstance(module, ConvNormAct):
            assert isinstance(module.norm, nn.BatchNorm2d)
            module.conv = fuse_conv_bn_eval(module.conv, module.norm)
            module.norm = nn.Identity()
        elif isinstance(module, TransformerBlock):
            norm = Affine(module.mlp_norm)
            conv = module.mlp_in
            conv.bias = nn.Parameter(conv(norm.shift).flatten())
            conv.weight *= norm.scale
            module.mlp_norm = nn.Identity()
            module.attention_norm = Affine(module.attention_norm)
        elif isinstance(module, SelfAttention):
            module.value_norm = Affine(module.value_norm)
    return network.requires_grad_(False)
