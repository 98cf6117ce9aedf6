"""Making a timm backbone cheap to train."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from yoloformer.model.backbone import TimmBackbone


def freeze_first_layers(backbone: TimmBackbone, stride: int) -> None:
    """Those on the largest maps cost the most and have the least to learn. Every norm keeps ImageNet's statistics."""
    body = backbone.body.eval()
    frozen_maps = sum(own <= stride for own in body.feature_info.reduction())
    if not frozen_maps:
        return
    # timm's models share no naming of their stages, so autograd says which weights make the last of those maps.
    features = body(backbone.mean.expand(1, 3, 64, 64))[frozen_maps - 1]
    parameters = list(body.parameters())
    gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is None)


def keep_depthwise_in_float32(backbone: TimmBackbone) -> None:
    """For a CPU, where their backward pass is several times slower in bfloat16."""
    for module in backbone.body.modules():
        if isinstance(module, nn.Conv2d) and module.groups == module.in_channels and module.weight.requires_grad:
            module.forward = partial(_in_float32, module.forward)  # type: ignore[method-assign]


def _in_float32(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return forward(x.float()).to(x.dtype)
