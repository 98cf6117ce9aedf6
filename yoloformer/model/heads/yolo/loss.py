"""The YOLO head's three losses."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from yoloformer.config import LossConfig
from yoloformer.model.heads.base import LossSums, Targets
from yoloformer.model.heads.iou import generalized_iou
from yoloformer.model.heads.yolo.assignment import (
    Assignment,
    assign_best_anchor,
    assign_dynamic,
    inside_ignored_regions,
    overlaps_a_box,
)
from yoloformer.model.heads.yolo.predictions import AnchorGrid, Predictions

LOSS_NAMES = ("box", "objectness", "classes")


def yolo_loss(predictions: Predictions, targets: Targets, grid: AnchorGrid, config: LossConfig) -> LossSums:
    """GIoU loss and label-smoothed cross-entropy at the positives, and focal loss on the objectness of every anchor."""
    dtype = predictions.boxes.dtype
    images = len(predictions.boxes)
    targets = targets._replace(boxes=targets.boxes.to(dtype))
    with torch.no_grad():
        if config.assigner == "dynamic":
            assigned = assign_dynamic(predictions, targets, grid, config.positives)
        else:
            assigned = assign_best_anchor(predictions, targets, grid)
        ignored = inside_ignored_regions(targets, images, grid)
        if config.ignore_iou is not None:
            ignored |= overlaps_a_box(predictions, targets, config.ignore_iou)
    positive = assigned.positive.to(dtype)

    box = (1 - generalized_iou(_at(assigned, predictions.boxes), targets.boxes.unsqueeze(1))) * positive
    objectness = _focal_loss(predictions.objectness, assigned, positive, ignored, config)
    classes = _class_loss(_at(assigned, predictions.classes), targets.labels, config.label_smoothing) * positive

    def by_image(by_box: Tensor) -> Tensor:
        return by_box.new_zeros(images).index_add(0, targets.images, by_box.sum(1))

    sums = [config.box * by_image(box), config.objectness * objectness.sum(1), config.classes * by_image(classes)]
    return LossSums(torch.stack(sums, 1), by_image(positive))


def _at(assigned: Assignment, values: Tensor) -> Tensor:
    """From (images, anchors, n) to (boxes, k, n)."""
    # index_select, because the gradient of plain indexing is summed in no fixed order on a CPU
    return values.flatten(0, 1).index_select(0, assigned.anchors.flatten()).unflatten(0, assigned.anchors.shape)


def _focal_loss(logits: Tensor, assigned: Assignment, positive: Tensor, ignored: Tensor, config: LossConfig) -> Tensor:
    """(images, anchors): quality focal loss (Li et al., 2020), which for targets of 0 and 1 is the focal loss."""
    flat = logits.flatten()
    anchors = assigned.anchors.flatten()
    zeros = flat.new_zeros(len(flat))
    target = zeros.index_add(0, anchors, (assigned.objectness * positive).flatten())
    is_positive = zeros.index_add(0, anchors, positive.flatten()) > 0
    alpha = torch.where(is_positive, config.focal_alpha, (1 - config.focal_alpha) * ~ignored.flatten())
    cross_entropy = binary_cross_entropy_with_logits(flat, target, reduction="none")
    return (cross_entropy * (flat.sigmoid() - target).abs() ** config.focal_gamma * alpha).view_as(logits)


def _class_loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """From (boxes, k, classes) logits to (boxes, k) sums of binary cross-entropy."""
    classes = logits.shape[2]
    one_hot = (labels.view(-1, 1, 1) == torch.arange(classes, device=labels.device)).to(logits.dtype)
    smoothed = one_hot * (1 - smoothing) + smoothing / classes
    return binary_cross_entropy_with_logits(logits, smoothed.expand_as(logits), reduction="none").sum(2)
