"""COCO's twelve figures, through pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yoloformer.evaluation.ground_truth import GroundTruth
from yoloformer.inference.detections import Detections
from yoloformer.support.boxes import area

FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
CAP = 100  # detections per image and class
OUTSIDE_EVERY_SIZE = -1.0


def coco_figures(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Detections], classes: int
) -> dict[str, float | None]:
    """A figure is None if no ground-truth box has that size."""
    annotations = []
    results = []
    for image, (true, detected) in enumerate(zip(ground_truths, detections, strict=True)):
        # pycocotools overwrites an `ignore` flag, but it does ignore a box whose area is out of range.
        areas = np.where(true.difficult, OUTSIDE_EVERY_SIZE, true.area)
        annotations += _entries(image, true.boxes, category_id=true.labels, area=areas, iscrowd=true.crowd)
        areas = area(detected.boxes)
        results += _entries(image, detected.boxes, category_id=detected.labels, area=areas, score=detected.scores)
    images = len(ground_truths)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_index(annotations, images, classes), _index(results, images, classes), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {name: float(value) if value >= 0 else None for name, value in zip(FIGURES, evaluation.stats, strict=True)}


def images_over_the_cap(ground_truths: Sequence[GroundTruth]) -> int:
    """Images with more objects of one class than COCO's figures can count."""
    counts = [np.bincount(image.labels[image.counted], minlength=1) for image in ground_truths]
    return sum(bool(by_class.max() > CAP) for by_class in counts)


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
