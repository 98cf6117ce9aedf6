"""Making a timm backbone cheap to train."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from yoloformer.model.backbone import TimmBackbone


def freeze_first_layers(backbone: TimmBackbone, stride: int) -> None:
    """Those on the largest maps cost the most and have the least to learn. Every norm keeps ImageNet's statistics.

    Layers past the last map that we use are frozen too, since DDP would wait for their gradients.
    """
    body = backbone.body.eval().requires_grad_()
    parameters, maps = list(body.parameters()), body(backbone.mean.expand(1, 3, 64, 64))

    # timm's models share no naming of their stages, so autograd says which weights make a map.
    def makers_of(features: list[Tensor]) -> list[bool]:
        if not features:
            return [False] * len(parameters)
        gradients = torch.autograd.grad([x.sum() for x in features], parameters, allow_unused=True, retain_graph=True)
        return [gradient is not None for gradient in gradients]

    frozen_maps = sum(own <= stride for own in body.feature_info.reduction())
    early, used = makers_of(maps[:frozen_maps][-1:]), makers_of([maps[index] for index in backbone.outputs])
    for parameter, is_early, is_used in zip(parameters, early, used, strict=True):
        parameter.requires_grad_(is_used and not is_early)


def keep_depthwise_in_float32(backbone: TimmBackbone) -> None:
    """For a CPU, where their backward pass is several times slower in bfloat16."""
    for module in backbone.body.modules():
        if isinstance(module, nn.Conv2d) and module.groups == module.in_channels and module.weight.requires_grad:
            module.forward = partial(_in_float32, module.forward)  # type: ignore[method-assign]


def _in_float32(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return forward(x.float()).to(x.dtype)
