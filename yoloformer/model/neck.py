"""YOLOv4's neck: spatial pyramid pooling, then a path aggregation network."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from yoloformer.model.layers import ConvUnit

LeakyUnit = partial(ConvUnit, leaky=True)


def _alternating(inputs: int, width: int, layers: int) -> nn.Sequential:
    """1x1 to `width`, 3x3 to twice that, 1x1 back, and so on."""
    units = [LeakyUnit(inputs, width, 1)]
    for _ in range(layers // 2):
        units += [LeakyUnit(width, 2 * width, 3), LeakyUnit(2 * width, width, 1)]
    return nn.Sequential(*units)


class PyramidPooling(nn.Module):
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
    def __init__(self, width: int, layers: int, upsample: str) -> None:
        super().__init__()
        self.reduce = LeakyUnit(2 * width, width, 1)
        self.upsample = nn.Upsample(scale_factor=2, mode=upsample)
        self.lateral = LeakyUnit(2 * width, width, 1)
        self.merge = _alternating(2 * width, width, layers)

    def forward(self, coarse: Tensor, lateral: Tensor) -> Tensor:
        return self.merge(torch.cat([self.lateral(lateral), self.upsample(self.reduce(coarse))], 1))


class BottomUp(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.downsample = LeakyUnit(width // 2, width, 3, stride=2)
        self.merge = _alternating(2 * width, width, layers)

    def forward(self, fine: Tensor, skip: Tensor) -> Tensor:
        return self.merge(torch.cat([self.downsample(fine), skip], 1))


class Neck(nn.Module):
    """Takes maps at strides 8, 16 and 32, and returns them mixed, at half their widths."""

    def __init__(self, widths: list[int], layers: int, upsample: str) -> None:
        super().__init__()
        fine, middle, coarse = widths
        self.pooling = PyramidPooling(coarse)
        self.down_to_middle = TopDown(middle // 2, layers, upsample)
        self.down_to_fine = TopDown(fine // 2, layers, upsample)
        self.up_to_middle = BottomUp(middle // 2, layers)
        self.up_to_coarse = BottomUp(coarse // 2, layers)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        fine, middle, coarse = features
        coarse = self.pooling(coarse)
        middle = self.down_to_middle(coarse, middle)
        fine = self.down_to_fine(middle, fine)
        middle = self.up_to_middle(fine, middle)
        return [fine, middle, self.up_to_coarse(middle, coarse)]
