"""IoU and GIoU of box tensors. Both arguments end in a dimension of 4, and broadcast against each other.

torchvision's `box_iou` takes only all pairs, and its GIoU loss indexes by a mask, for which the host waits on a GPU.
"""

import torch
from torch import Tensor

TINY_AREA = 1e-9


def _area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).clamp(min=0).unbind(-1)
    return width * height


def _intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    intersection = _area(torch.maximum(a[..., :2], b[..., :2]), torch.minimum(a[..., 2:], b[..., 2:]))
    return intersection, _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - intersection


def iou(a: Tensor, b: Tensor) -> Tensor:
    intersection, union = _intersection_and_union(a, b)
    return intersection / (union + TINY_AREA)


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """GIoU (Rezatofighi et al., 2019): the IoU, less the share of the enclosing box that neither covers."""
    intersection, union = _intersection_and_union(a, b)
    hull = _area(torch.minimum(a[..., :2], b[..., :2]), torch.maximum(a[..., 2:], b[..., 2:]))
    return intersection / (union + TINY_AREA) - (hull - union) / (hull + TINY_AREA)
