"""COCO's twelve figures, through pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yoloformer.data.boxes import area
from yoloformer.evaluation.truth import Truth
from yoloformer.inference.detections import Detections

FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
CAP = 100  # detections per image and class
OUTSIDE_EVERY_SIZE = -1.0


def coco_figures(truths: Sequence[Truth], found: Sequence[Detections], classes: int) -> dict[str, float | None]:
    """A figure is None if no true box has that size."""
    true_boxes, detections = [], []
    for image, (truth, ours) in enumerate(zip(truths, found, strict=True)):
        # pycocotools overwrites an `ignore` flag, but it does ignore a box whose area is out of range.
        areas = np.where(truth.difficult, OUTSIDE_EVERY_SIZE, truth.area)
        true_boxes += _entries(image, truth.boxes, category_id=truth.labels, area=areas, iscrowd=truth.crowd)
        detections += _entries(image, ours.boxes, category_id=ours.labels, area=area(ours.boxes), score=ours.scores)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _index(true_boxes, len(truths), classes), _index(detections, len(truths), classes), "bbox"
        )
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {name: float(value) if value >= 0 else None for name, value in zip(FIGURES, evaluation.stats, strict=True)}


def images_over_the_cap(truths: Sequence[Truth]) -> int:
    """Images with more objects of one class than COCO's figures can count."""
    return sum(bool(np.bincount(truth.labels[truth.counted], minlength=1).max() > CAP) for truth in truths)


def _entries(image: int, boxes: np.ndarray, **columns: np.ndarray) -> list[dict[str, Any]]:
    columns["bbox"] = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image) for row in rows]


def _index(entries: list[dict[str, Any]], images: int, classes: int) -> COCO:
    """Built by hand, because `loadRes` fails on no detections."""
    for number, entry in enumerate(entries, 1):  # from 1, because a match to id 0 counts as a miss
        entry["id"] = number
    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in range(classes)],
        "annotations": entries,
    }
    index.createIndex()
    return index
