"""YOLOv4's neck: spatial pyramid pooling (SPP), then a path aggregation network (PANet)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from yoloformer.model.layers import ConvNormLeaky
from yoloformer.model.spec import PANetSpec


def _alternating(inputs: int, width: int, layers: int) -> nn.Sequential:
    """1x1 to `width`, 3x3 to twice that, 1x1 back, and so on."""
    units = [ConvNormLeaky(inputs, width, 1)]
    for _ in range(layers // 2):
        units += [ConvNormLeaky(width, 2 * width, 3), ConvNormLeaky(2 * width, width, 1)]
    return nn.Sequential(*units)


class SPP(nn.Module):
    """Spatial pyramid pooling (He et al., 2015): a map beside its maxima over 5, 9 and 13 cells."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        width = inputs // 2
        self.before = _alternating(inputs, width, 3)
        self.after = _alternating(4 * width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        pools = [self.before(x)]
        for _ in range(3):  # pooling by 5 twice is pooling by 9, and three times by 13
            pools.insert(0, functional.max_pool2d(pools[0], 5, stride=1, padding=2))
        return self.after(torch.cat(pools, 1))


class TopDown(nn.Module):
    """A step of the feature pyramid (FPN): a coarser map is enlarged and merged with a lateral one."""

    def __init__(self, width: int, layers: int, upsample: str) -> None:
        super().__init__()
        self.reduce = ConvNormLeaky(2 * width, width, 1)
        self.upsample = nn.Upsample(scale_factor=2, mode=upsample)
        self.lateral = ConvNormLeaky(2 * width, width, 1)
        self.merge = _alternating(2 * width, width, layers)

    def forward(self, coarser: Tensor, lateral: Tensor) -> Tensor:
        return self.merge(torch.cat([self.lateral(lateral), self.upsample(self.reduce(coarser))], 1))


class BottomUp(nn.Module):
    """A step of the path back up: a finer map is shrunk and merged with a lateral one."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.downsample = ConvNormLeaky(width // 2, width, 3, stride=2)
        self.merge = _alternating(2 * width, width, layers)

    def forward(self, finer: Tensor, lateral: Tensor) -> Tensor:
        return self.merge(torch.cat([self.downsample(finer), lateral], 1))


class PANet(nn.Module):
    """The path aggregation network (Liu et al., 2018). It mixes p3, p4 and p5, and halves their widths."""

    def __init__(self, spec: PANetSpec, widths: tuple[int, int, int]) -> None:
        super().__init__()
        p3, p4, p5 = widths
        # These names are keys of stored weights: fine is p3, middle p4 and coarse p5.
        self.pooling = SPP(p5)
        self.down_to_middle = TopDown(p4 // 2, spec.merge_layers, spec.upsample)
        self.down_to_fine = TopDown(p3 // 2, spec.merge_layers, spec.upsample)
        self.up_to_middle = BottomUp(p4 // 2, spec.merge_layers)
        self.up_to_coarse = BottomUp(p5 // 2, spec.merge_layers)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        p3, p4, p5 = features
        p5 = self.pooling(p5)
        p4 = self.down_to_middle(p5, p4)
        p3 = self.down_to_fine(p4, p3)
        p4 = self.up_to_middle(p3, p4)
        p5 = self.up_to_coarse(p4, p5)
        return [p3, p4, p5]
