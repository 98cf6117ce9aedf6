"""The page of `eval --out`: where a model goes wrong."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yoloformer import pages
from yoloformer.data.dataset import Dataset
from yoloformer.data.schema import Row
from yoloformer.drawing import GREEN, RED, WHITE, draw_boxes
from yoloformer.evaluation import charts, mistakes
from yoloformer.evaluation.curves import curves
from yoloformer.evaluation.mistakes import Judged, Kind
from yoloformer.evaluation.summary import class_table, figure
from yoloformer.evaluation.truth import Truth
from yoloformer.inference.detections import DISPLAY_CONFIDENCE, Detections
from yoloformer.storage import Location
from yoloformer.terminal import Table

WORST_IMAGES, MOST_CAPTIONS = 12, 10


def write_page(
    file: Location, name: str, dataset: Dataset, report: dict[str, Any], scored: Sequence[tuple[Truth, Detections]]
) -> dict[str, Any]:
    """Returns the figures that the page adds to `report`."""
    classes = dataset.manifest.classes
    judged = [mistakes.judge(*pair, report["iou"]) for pair in scored]
    overall, by_class = curves([image.matches() for image in judged])
    best, lost = overall.best(), mistakes.map_lost(judged, classes)
    confidence = math.floor(1000 * best["confidence"]) / 1000 if best else DISPLAY_CONFIDENCE
    shown = [image.above(confidence) for image in judged]
    counts = mistakes.error_counts(shown)
    errors: list[list[object]] = [
        [f"{kind.name.capitalize()}: {meaning.lower()}", figure(lost[kind]), counts[kind]]
        for kind, meaning in mistakes.MEANINGS.items()
    ]
    pages.write_page(
        Path(__file__).with_suffix(".html"),
        file,
        "eval",
        name=name,
        dataset=dataset.location.name,
        report=report,
        classes=class_table(report),
        coco=Table(["COCO", ""], [[key, figure(value, "n/a")] for key, value in report["coco"].items()]),
        errors=Table(["Error", "mAP lost", "Count"], errors),
        confidence=confidence,
        threshold=_advice(best, confidence, report["split"]),
        charts={
            "curves": charts.precision_recall(by_class, classes),
            "threshold": charts.by_confidence(overall, confidence),
            "confusion": charts.confusion_matrix(mistakes.confusion(shown, len(classes)), classes),
        },
        worst=_worst_images(dataset, report["split"], shown),
    )
    return {"best_threshold": best, "map_lost": {kind.name.lower(): value for kind, value in lost.items()}}


def _advice(best: dict[str, float] | None, confidence: float, split: str) -> str:
    if best is None:
        return "Nothing was found at any confidence."
    return (
        f"F1 is best at --confidence {confidence}: {best['f1']:.3f}, with precision {best['precision']:.3f} and recall "
        f"{best['recall']:.3f}." + (" Choose the threshold that you ship on --split val." if split == "test" else "")
    )


def _worst_images(dataset: Dataset, split: str, judged: list[Judged]) -> list[pages.Photo]:
    faults = np.array([(image.kinds != Kind.HIT).sum() + image.not_reached_by(Kind.HIT).sum() for image in judged])
    worst = [index for index in np.argsort(-faults, kind="stable")[:WORST_IMAGES].tolist() if faults[index]]
    return [_photo(row, judged[index]) for index, row in zip(worst, dataset.rows_at(split, worst), strict=True)]


def _photo(row: Row, image: Judged) -> pages.Photo:
    pixels = pages.thumbnail(row)
    wrong, unfound, classes = image.kinds != Kind.HIT, image.not_reached_by(Kind.HIT), image.found.classes
    boxes = np.concatenate([image.found.boxes[wrong], image.truth.boxes[unfound], image.found.boxes[~wrong]])
    colors = [RED] * wrong.sum() + [WHITE] * unfound.sum() + [GREEN] * (~wrong).sum()
    captions = [f"{found.label} {found.score:.2f}" for found in image.found.where(wrong)]
    captions = (captions + [classes[label] for label in image.truth.labels[unfound]])[:MOST_CAPTIONS]
    scale = [pixels.shape[1] / row.original_width, pixels.shape[0] / row.original_height] * 2
    picture = draw_boxes(pixels, boxes * scale, colors, captions + [""] * (len(boxes) - len(captions)))
    return pages.Photo.of(picture, f"{row.key}: {wrong.sum()} wrong, {unfound.sum()} not found")
