"""The detection heads, and the decoding of their outputs into boxes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yoloformer.model.backbone import STRIDES
from yoloformer.model.neck import LeakyUnit

ANCHORS_PER_CELL = 3
CENTRE_SCALES = {"darknet": (1.2, 1.1, 1.05), "wide": (2.0, 2.0, 2.0)}
OBJECTNESS_PRIOR = -4.5
LARGEST_LOG_SCALE = 8.0  # keeps exp() and the areas made from it finite


class Predictions(NamedTuple):
    """One row per anchor box, ordered by stride, row, column and anchor. Never below float32."""

    boxes: Tensor
    """(images, rows, 4): x0, y0, x1, y1 in the input's pixels."""
    objectness: Tensor
    """(images, rows) logits."""
    classes: Tensor
    """(images, rows, classes) logits."""

    def scores(self) -> Tensor:
        """(images, rows, classes), from 0 to 1."""
        return self.objectness.sigmoid().unsqueeze(2) * self.classes.sigmoid()


class Head(nn.Module):
    anchors: Tensor

    def __init__(self, widths: list[int], classes: int, anchors: Tensor, decoding: str) -> None:
        """`anchors` is nine widths and heights in pixels, smallest first."""
        super().__init__()
        self.centre_scales = CENTRE_SCALES[decoding]
        self.register_buffer("anchors", anchors.view(len(STRIDES), ANCHORS_PER_CELL, 2), persistent=False)
        self.hidden = nn.ModuleList(LeakyUnit(width // 2, width, 3) for width in widths)
        self.output = nn.ModuleList(_output_layer(width, classes) for width in widths)

    def forward(self, features: list[Tensor], drop: tuple[Tensor, ...] = ()) -> Predictions:
        boxes, scores = [], []
        for level, x in enumerate(features):
            x = self.hidden[level](x)
            x = self.output[level](x * drop[level].to(x.dtype) if drop else x)
            raw = x.permute(0, 2, 3, 1).unflatten(3, (ANCHORS_PER_CELL, -1)).to(self.anchors.dtype)
            offsets, logits = raw.split([4, raw.shape[-1] - 4], -1)
            boxes.append(self._decode(offsets, level).flatten(1, 3))
            scores.append(logits.flatten(1, 3))
        joined = torch.cat(scores, 1)
        return Predictions(torch.cat(boxes, 1), joined[..., 0], joined[..., 1:])

    def _decode(self, offsets: Tensor, level: int) -> Tensor:
        rows, columns = (torch.arange(side, device=offsets.device) for side in offsets.shape[1:3])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).unsqueeze(2)
        shift, log_scale = offsets.chunk(2, -1)
        centre = ((shift.sigmoid() - 0.5) * self.centre_scales[level] + 0.5 + cells) * STRIDES[level]
        half = log_scale.clamp(max=LARGEST_LOG_SCALE).exp() * (self.anchors[level] / 2)
        return torch.cat([centre - half, centre + half], -1)


def _output_layer(width: int, classes: int) -> nn.Conv2d:
    layer = nn.Conv2d(width, ANCHORS_PER_CELL * (5 + classes), 1)
    nn.init.normal_(layer.weight, std=0.01)
    prior = [0.0] * 4 + [OBJECTNESS_PRIOR] + [-math.log(max(classes - 1, 1))] * classes
    layer.bias = nn.Parameter(torch.tensor(prior * ANCHORS_PER_CELL))
    return layer
