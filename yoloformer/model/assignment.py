"""Which predictions answer for which true box, and which are left out of the loss.

Boxes are one flat list for the whole batch, and each looks at a fixed number of candidates. Memory therefore
grows with the number of boxes alone, and no shape depends on a tensor's values, so the host never waits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from yoloformer.model.backbone import STRIDES
from yoloformer.model.head import ANCHORS_PER_CELL, Predictions
from yoloformer.model.overlap import iou

MOST_PAIRS_AT_ONCE = 2**22
LEAST_SHAPE_FIT = 0.25
IOU_EXPONENT = 4


class Targets(NamedTuple):
    boxes: Tensor
    """(boxes, 4) in the input's pixels."""
    labels: Tensor
    images: Tensor
    """The position in the batch of each box's image."""
    ignored_regions: Tensor
    """(regions, 4): crowds, and what is left of objects that were mostly cut off."""
    ignored_images: Tensor


class Assignment(NamedTuple):
    rows: Tensor
    """(boxes, k) indexes into the predictions, flattened over images."""
    positive: Tensor
    """(boxes, k): whether the row answers for that box. No row answers for two."""
    objectness: Tensor
    """(boxes, k): the objectness to learn there."""


def assign_best_anchor(predictions: Predictions, targets: Targets, anchors: Tensor, size: int) -> Assignment:
    """The cell that holds the box's centre, and the anchor of highest IoU."""
    sizes, anchor_sizes = (targets.boxes[:, 2:] - targets.boxes[:, :2]).unsqueeze(1), anchors.flatten(0, 1)
    fit, best = iou(_from_origin(sizes), _from_origin(anchor_sizes)).max(1, keepdim=True)
    rows = _candidate_rows(predictions, targets, size, reach=0.0)[..., 0].gather(1, best)
    positive = _wins_its_row(rows, fit, predictions.objectness.numel())
    return Assignment(rows, positive, torch.ones_like(fit))


def assign_dynamic(predictions: Predictions, targets: Targets, anchors: Tensor, size: int, most: int) -> Assignment:
    """Of the four cells nearest the centre at each stride, the `most` anchors that now predict the box best."""
    rows = _candidate_rows(predictions, targets, size, reach=0.5)
    ratio = (targets.boxes[:, 2:] - targets.boxes[:, :2]).unsqueeze(1) / anchors.flatten(0, 1)
    fit = torch.minimum(ratio, 1 / ratio).amin(2)
    suitable = (fit >= fit.amax(1, keepdim=True).clamp(max=LEAST_SHAPE_FIT)).unsqueeze(2).expand_as(rows).flatten(1)
    rows = rows.flatten(1)
    overlap = iou(predictions.boxes.flatten(0, 1)[rows], targets.boxes.unsqueeze(1))
    class_score = predictions.classes.flatten(0, 1)[rows, targets.labels.unsqueeze(1)].sigmoid()
    quality = torch.where(suitable, overlap**IOU_EXPONENT * class_score.sqrt(), -1)
    quality, chosen = quality.topk(most, 1)
    rows, overlap = rows.gather(1, chosen), overlap.gather(1, chosen)
    positive = _wins_its_row(rows, torch.where(quality >= 0, overlap, -1), predictions.objectness.numel())
    return Assignment(rows, positive, overlap)


def inside_ignored_regions(targets: Targets, images: int, size: int) -> Tensor:
    """(images, rows): whether the centre of the row's cell lies in an ignored region."""
    masks = []
    for stride in STRIDES:
        side = size // stride
        left, top, right, bottom = (targets.ignored_regions / stride - 0.5).ceil().clamp(0, side).long().unbind(1)
        # Each region marks its four corners; two running sums then fill it.
        corners = torch.zeros(images, side + 1, side + 1, dtype=torch.long, device=left.device)
        for y, x, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
            cell = (targets.ignored_images * (side + 1) + y) * (side + 1) + x
            corners.view(-1).index_add_(0, cell, torch.full_like(cell, sign))
        covered = corners.cumsum(1).cumsum(2)[:, :side, :side] > 0
        masks.append(covered.unsqueeze(3).expand(-1, -1, -1, ANCHORS_PER_CELL).flatten(1))
    return torch.cat(masks, 1)


def overlaps_a_box(predictions: Predictions, targets: Targets, threshold: float) -> Tensor:
    """(images, rows): whether the prediction's IoU with any true box of its image is above `threshold`."""
    hits = torch.zeros_like(predictions.objectness)
    block = max(1, MOST_PAIRS_AT_ONCE // hits.shape[1])
    for boxes, images in zip(targets.boxes.split(block), targets.images.split(block), strict=True):
        hits.index_add_(0, images, (iou(predictions.boxes[images], boxes.unsqueeze(1)) > threshold).to(hits.dtype))
    return hits > 0


def _from_origin(sizes: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(sizes), sizes], -1)


def _candidate_rows(predictions: Predictions, targets: Targets, size: int, reach: float) -> Tensor:
    """(boxes, 9 anchors, 4): the rows of the cells that lie `reach` cells diagonally from each box's centre."""
    centres = (targets.boxes[:, :2] + targets.boxes[:, 2:]) / 2
    anchor = torch.arange(ANCHORS_PER_CELL, device=centres.device).view(1, -1, 1)
    first_row = (targets.images * predictions.objectness.shape[1]).view(-1, 1, 1)
    rows = []
    for stride in STRIDES:
        side = size // stride
        x, y = torch.stack([centres / stride - reach, centres / stride + reach], 2).clamp(0, side - 1).long().unbind(1)
        cells = (y.unsqueeze(2) * side + x.unsqueeze(1)).flatten(1).unsqueeze(1)
        rows.append(first_row + cells * ANCHORS_PER_CELL + anchor)
        first_row = first_row + side * side * ANCHORS_PER_CELL
    return torch.cat(rows, 1)


def _wins_its_row(rows: Tensor, strength: Tensor, row_count: int) -> Tensor:
    """One claim per row: the strongest, and of equals the last. A negative strength is no claim."""
    strongest = strength.new_zeros(row_count).scatter_reduce_(0, rows.flatten(), strength.flatten(), "amax")
    order = torch.arange(1, rows.numel() + 1, device=rows.device, dtype=torch.int32).view_as(rows)
    claim = torch.where(strength == strongest[rows], order, 0)
    last = claim.new_zeros(row_count).scatter_reduce_(0, rows.flatten(), claim.flatten(), "amax")
    return order == last[rows]
