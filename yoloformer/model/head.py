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

    def __init__(self, widths: list[int], classes: int, anchors: Tensor, decoding: str, decoupled: bool) -> None:
        """`anchors` is nine widths and heights in pixels, smallest first.

        Decoupled, classes have a branch of their own, and both branches add the backbone's map to their hidden layer.
        """
        super().__init__()
        self.centre_scales, self.decoupled = CENTRE_SCALES[decoding], decoupled
        self.register_buffer("anchors", anchors.view(len(STRIDES), ANCHORS_PER_CELL, 2), persistent=False)
        of_box, of_classes = [0.0] * 4 + [OBJECTNESS_PRIOR], [-math.log(max(classes - 1, 1))] * classes
        self.hidden, self.output = _branch(widths, of_box if decoupled else of_box + of_classes)
        if decoupled:
            self.class_hidden, self.class_output = _branch(widths, of_classes)

    def forward(self, features: list[Tensor], backbone: list[Tensor], drop: tuple[Tensor, ...] = ()) -> Predictions:
        def run(hidden: nn.ModuleList, output: nn.ModuleList, level: int) -> Tensor:
            x = hidden[level](features[level])
            x = x + backbone[level] if self.decoupled else x
            x = output[level](x * drop[level].to(x.dtype) if drop else x)
            return x.permute(0, 2, 3, 1).unflatten(3, (ANCHORS_PER_CELL, -1)).to(self.anchors.dtype)

        boxes, objectness, classes = [], [], []
        for level in range(len(STRIDES)):
            raw = run(self.hidden, self.output, level)
            boxes.append(self._decode(raw[..., :4], level))
            objectness.append(raw[..., 4])
            classes.append(run(self.class_hidden, self.class_output, level) if self.decoupled else raw[..., 5:])
        return Predictions(*(torch.cat([x.flatten(1, 3) for x in part], 1) for part in (boxes, objectness, classes)))

    def _decode(self, offsets: Tensor, level: int) -> Tensor:
        rows, columns = (torch.arange(side, device=offsets.device) for side in offsets.shape[1:3])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).unsqueeze(2)
        shift, log_scale = offsets.chunk(2, -1)
        centre = ((shift.sigmoid() - 0.5) * self.centre_scales[level] + 0.5 + cells) * STRIDES[level]
        half = log_scale.clamp(max=LARGEST_LOG_SCALE).exp() * (self.anchors[level] / 2)
        return torch.cat([centre - half, centre + half], -1)


def _branch(widths: list[int], prior: list[float]) -> tuple[nn.ModuleList, nn.ModuleList]:
    """Each stride's hidden and output layer. `prior` is what every anchor predicts at first."""
    outputs = [nn.Conv2d(width, ANCHORS_PER_CELL * len(prior), 1) for width in widths]
    for layer in outputs:
        nn.init.normal_(layer.weight, std=0.01)
        layer.bias = nn.Parameter(torch.tensor(prior * ANCHORS_PER_CELL))
    return nn.ModuleList(LeakyUnit(width // 2, width, 3) for width in widths), nn.ModuleList(outputs)
