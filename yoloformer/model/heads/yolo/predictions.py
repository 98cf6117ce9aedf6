"""The outputs of the YOLO head."""

from typing import NamedTuple

from torch import Tensor

ANCHORS_PER_CELL = 3


class Predictions(NamedTuple):
    """One for each anchor, ordered by stride, row, column and anchor shape. Never below float32."""

    boxes: Tensor
    """(images, anchors, 4): x0, y0, x1, y1 in the input's pixels."""
    objectness: Tensor
    """(images, anchors) logits."""
    classes: Tensor
    """(images, anchors, classes) logits."""


class AnchorGrid(NamedTuple):
    """Where the anchors of a square input lie."""

    shapes: Tensor
    """(strides, ANCHORS_PER_CELL, 2): widths and heights in pixels."""
    strides: tuple[int, ...]
    image_size: int
