"""Label assignment: which anchors are positives for each ground-truth box, and which the loss ignores.

Boxes are one flat list for the whole batch, and each looks at a fixed number of candidates. Memory therefore
grows with the number of boxes alone, and no shape depends on a tensor's values, so the host never waits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from yoloformer.model.heads.base import Targets
from yoloformer.model.heads.iou import iou
from yoloformer.model.heads.yolo.predictions import ANCHORS_PER_CELL, AnchorGrid, Predictions

MAX_PAIRS_AT_ONCE = 2**22
MIN_SHAPE_FIT = 0.25
IOU_EXPONENT = 4


class Assignment(NamedTuple):
    anchors: Tensor
    """(boxes, k): each box's candidates, as indexes into the predictions flattened over images."""
    positive: Tensor
    """(boxes, k): whether the candidate is a positive for that box. No anchor is one for two boxes."""
    objectness: Tensor
    """(boxes, k): the objectness target."""


def assign_best_anchor(predictions: Predictions, targets: Targets, grid: AnchorGrid) -> Assignment:
    """YOLOv3's static assignment (Redmon and Farhadi, 2018): one positive for each box, with a target of 1.

    It is the anchor whose shape has the highest IoU with the box's, in the cell that holds the box's centre. Of two
    boxes that want one anchor, the better fitting gets it, and the other has no positive.
    """
    box_shapes = _at_origin(_sizes(targets.boxes)).unsqueeze(1)
    fit, best_shape = iou(box_shapes, _at_origin(grid.shapes.flatten(0, 1))).max(1, keepdim=True)
    anchors = _candidates(predictions, targets, grid, reach=0.0)[..., 0].gather(1, best_shape)
    positive = _wins_its_anchor(anchors, fit, predictions.objectness.numel())
    return Assignment(anchors, positive, torch.ones_like(fit))


def assign_dynamic(predictions: Predictions, targets: Targets, grid: AnchorGrid, top_k: int) -> Assignment:
    """Task-aligned assignment (TAL; Feng et al., 2021, "TOOD"), over the anchors near each box's centre.

    A box's candidates are the anchors of the four cells nearest its centre, at each stride, whose sides are within a
    factor of four of its own. If no shape is that close, the closest one counts. The `top_k` with the highest
    IoU^4 * sqrt(class score), as they now predict, are its positives, and their IoU is their objectness target.
    An anchor that several boxes choose goes to the one that it overlaps most.
    """
    by_shape = _candidates(predictions, targets, grid, reach=0.5)
    ratio = _sizes(targets.boxes).unsqueeze(1) / grid.shapes.flatten(0, 1)
    fit = torch.minimum(ratio, 1 / ratio).amin(2)
    shape_suits = fit >= fit.amax(1, keepdim=True).clamp(max=MIN_SHAPE_FIT)
    suitable = shape_suits.unsqueeze(2).expand_as(by_shape).flatten(1)
    candidates = by_shape.flatten(1)

    overlap = iou(predictions.boxes.flatten(0, 1)[candidates], targets.boxes.unsqueeze(1))
    class_score = predictions.classes.flatten(0, 1)[candidates, targets.labels.unsqueeze(1)].sigmoid()
    alignment = torch.where(suitable, overlap**IOU_EXPONENT * class_score.sqrt(), -1)
    alignment, chosen = alignment.topk(top_k, 1)
    anchors = candidates.gather(1, chosen)
    overlap = overlap.gather(1, chosen)
    positive = _wins_its_anchor(anchors, torch.where(alignment >= 0, overlap, -1), predictions.objectness.numel())
    return Assignment(anchors, positive, overlap)


def inside_ignored_regions(targets: Targets, images: int, grid: AnchorGrid) -> Tensor:
    """(images, anchors): whether the centre of the anchor's cell lies in an ignored region.

    This is a summed-area table in reverse: each region marks its four corners, and two running sums then fill it.
    """
    masks = []
    for stride in grid.strides:
        side = grid.image_size // stride
        left, top, right, bottom = (targets.ignored_regions / stride - 0.5).ceil().clamp(0, side).long().unbind(1)
        corners = torch.zeros(images, side + 1, side + 1, dtype=torch.long, device=left.device)
        for y, x, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
            cell = (targets.ignored_images * (side + 1) + y) * (side + 1) + x
            corners.view(-1).index_add_(0, cell, torch.full_like(cell, sign))
        covered = corners.cumsum(1).cumsum(2)[:, :side, :side] > 0
        masks.append(covered.unsqueeze(3).expand(-1, -1, -1, ANCHORS_PER_CELL).flatten(1))
    return torch.cat(masks, 1)


def overlaps_a_box(predictions: Predictions, targets: Targets, threshold: float) -> Tensor:
    """(images, anchors): darknet's `ignore_thresh`, a prediction whose IoU with any box of its image is above it."""
    overlaps = torch.zeros_like(predictions.objectness)
    block = max(1, MAX_PAIRS_AT_ONCE // overlaps.shape[1])
    for boxes, images in zip(targets.boxes.split(block), targets.images.split(block), strict=True):
        is_above = iou(predictions.boxes[images], boxes.unsqueeze(1)) > threshold
        overlaps.index_add_(0, images, is_above.to(overlaps.dtype))
    return overlaps > 0


def _sizes(boxes: Tensor) -> Tensor:
    return boxes[:, 2:] - boxes[:, :2]


def _at_origin(sizes: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(sizes), sizes], -1)


def _candidates(predictions: Predictions, targets: Targets, grid: AnchorGrid, reach: float) -> Tensor:
    """(boxes, anchor shapes, 4): the anchors of the cells that lie `reach` cells diagonally from each box's centre."""
    centres = (targets.boxes[:, :2] + targets.boxes[:, 2:]) / 2
    within_cell = torch.arange(ANCHORS_PER_CELL, device=centres.device).view(1, -1, 1)
    first_of_level = (targets.images * predictions.objectness.shape[1]).view(-1, 1, 1)
    anchors = []
    for stride in grid.strides:
        side = grid.image_size // stride
        reached = torch.stack([centres / stride - reach, centres / stride + reach], 2)
        x, y = reached.clamp(0, side - 1).long().unbind(1)
        cells = (y.unsqueeze(2) * side + x.unsqueeze(1)).flatten(1).unsqueeze(1)
        anchors.append(first_of_level + cells * ANCHORS_PER_CELL + within_cell)
        first_of_level = first_of_level + side * side * ANCHORS_PER_CELL
    return torch.cat(anchors, 1)


def _wins_its_anchor(anchors: Tensor, strength: Tensor, anchor_count: int) -> Tensor:
    """One claim per anchor: the strongest, and of equals the last. A negative strength is no claim."""
    strongest = strength.new_zeros(anchor_count).scatter_reduce_(0, anchors.flatten(), strength.flatten(), "amax")
    order = torch.arange(1, anchors.numel() + 1, device=anchors.device, dtype=torch.int32).view_as(anchors)
    claim = torch.where(strength == strongest[anchors], order, 0)
    last = claim.new_zeros(anchor_count).scatter_reduce_(0, anchors.flatten(), claim.flatten(), "amax")
    return order == last[anchors]
