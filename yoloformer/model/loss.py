"""GIoU for boxes, focal loss for objectness and smoothed cross-entropy for classes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yoloformer.config import LossConfig
from yoloformer.model.assignment import (
    Targets,
    assign_best_anchor,
    assign_dynamic,
    inside_ignored_regions,
    overlaps_a_box,
)
from yoloformer.model.head import Predictions
from yoloformer.model.overlap import generalized_iou

LOSS_NAMES = ("box", "objectness", "classes")


class LossSums(NamedTuple):
    """Sums for each image, so that a micro-batch's positives can be added up before anything is divided by them."""

    losses: Tensor
    """(images, 3): a weighted sum for each of `LOSS_NAMES`."""
    positives: Tensor
    """(images,)"""


def detection_loss(
    predictions: Predictions, targets: Targets, anchors: Tensor, size: int, config: LossConfig
) -> LossSums:
    """Every head stays in the graph, even for a batch without boxes."""
    dtype = predictions.boxes.dtype
    targets = targets._replace(boxes=targets.boxes.to(dtype))
    with torch.no_grad():
        if config.assigner == "dynamic":
            assigned = assign_dynamic(predictions, targets, anchors, size, config.positives)
        else:
            assigned = assign_best_anchor(predictions, targets, anchors, size)
        rows, positive = assigned.rows.flatten(), assigned.positive.to(dtype)
        ignored = inside_ignored_regions(targets, len(predictions.boxes), size)
        if config.ignore_iou is not None:
            ignored |= overlaps_a_box(predictions, targets, config.ignore_iou)
        blank = predictions.objectness.new_zeros(predictions.objectness.numel())
        wanted_objectness = blank.index_add(0, rows, (assigned.objectness * positive).flatten())
        is_positive = blank.index_add(0, rows, positive.flatten()) > 0
        focal_weight = torch.where(is_positive, config.focal_alpha, (1 - config.focal_alpha) * ~ignored.flatten())

    def at_rows(values: Tensor) -> Tensor:
        # index_select, because the gradient of plain indexing is summed in no fixed order on a CPU
        return values.flatten(0, 1).index_select(0, rows).unflatten(0, positive.shape)

    box = (1 - generalized_iou(at_rows(predictions.boxes), targets.boxes.unsqueeze(1))) * positive

    logits = predictions.objectness.flatten()
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, wanted_objectness, reduction="none")
    objectness = cross_entropy * (logits.sigmoid() - wanted_objectness).abs() ** config.focal_gamma * focal_weight

    class_logits = at_rows(predictions.classes)
    class_count = class_logits.shape[2]
    one_hot = (targets.labels.view(-1, 1, 1) == torch.arange(class_count, device=rows.device)).to(dtype)
    smoothed = (one_hot * (1 - config.label_smoothing) + config.label_smoothing / class_count).expand_as(class_logits)
    classes = functional.binary_cross_entropy_with_logits(class_logits, smoothed, reduction="none").sum(2) * positive

    def by_image(values: Tensor) -> Tensor:
        return values.new_zeros(len(predictions.boxes)).index_add(0, targets.images, values.sum(1))

    sums = [
        config.box * by_image(box),
        config.objectness * objectness.view_as(predictions.objectness).sum(1),
        config.classes * by_image(classes),
    ]
    return LossSums(torch.stack(sums, 1), by_image(positive))
