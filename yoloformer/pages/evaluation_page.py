"""The page of `eval --out`: where a model goes wrong."""

from pathlib import Path

import numpy as np

from yoloformer.dataset.reader import Dataset
from yoloformer.dataset.schema import Row
from yoloformer.evaluation import tide
from yoloformer.evaluation.scores import ErrorAnalysis, Scores
from yoloformer.pages import evaluation_charts
from yoloformer.pages.photos import Photo, thumbnail
from yoloformer.pages.render import write_page
from yoloformer.support.drawing import GREEN, RED, WHITE, draw_boxes
from yoloformer.support.storage import Location
from yoloformer.support.terminal import Table, figure

WORST_IMAGES = 12
MAX_CAPTIONS = 10


def write_evaluation_page(out: Location, name: str, dataset: Dataset, scores: Scores, analysis: ErrorAnalysis) -> None:
    shown = [image.above(analysis.confidence) for image in analysis.images]
    counts = tide.error_counts(shown)
    errors: list[list[object]] = [
        [f"{error.name.capitalize()}: {meaning.lower()}", figure(analysis.map_lost[error]), counts[error]]
        for error, meaning in tide.MEANINGS.items()
    ]
    confusion = tide.confusion(shown, len(dataset.classes))
    write_page(
        Path(__file__).with_suffix(".html"),
        out,
        "eval",
        name=name,
        dataset=dataset.location.name,
        scores=scores,
        classes=scores.class_table(),
        coco=Table(["COCO", ""], [[key, figure(value, "n/a")] for key, value in scores.coco.items()]),
        errors=Table(["Error", "mAP lost", "Count"], errors),
        confidence=analysis.confidence,
        threshold=_advice(analysis, scores.split),
        charts={
            "curves": evaluation_charts.precision_recall(analysis.by_class, dataset.classes),
            "threshold": evaluation_charts.by_confidence(analysis.overall, analysis.confidence),
            "confusion": evaluation_charts.confusion_matrix(confusion, dataset.classes),
        },
        worst=_worst_images(dataset, scores.split, shown),
    )


def _advice(analysis: ErrorAnalysis, split: str) -> str:
    best = analysis.overall.best()
    if best is None:
        return "Nothing was found at any confidence."
    advice = (
        f"F1 is best at --confidence {analysis.confidence}: {best['f1']:.3f}, with precision {best['precision']:.3f} "
        f"and recall {best['recall']:.3f}."
    )
    return advice + " Choose the threshold that you ship on --split val." if split == "test" else advice


def _worst_images(dataset: Dataset, split: str, images: list[tide.ImageErrors]) -> list[Photo]:
    faults = np.array([(~image.true_positives).sum() + image.false_negatives.sum() for image in images])
    worst = [index for index in np.argsort(-faults, kind="stable")[:WORST_IMAGES].tolist() if faults[index]]
    return [_photo(row, images[index]) for index, row in zip(worst, dataset.rows_at(split, worst), strict=True)]


def _photo(row: Row, image: tide.ImageErrors) -> Photo:
    right = image.detections[image.true_positives]
    wrong = image.detections[~image.true_positives]
    unfound_boxes = image.ground_truth.boxes[image.false_negatives]
    unfound_labels = image.ground_truth.labels[image.false_negatives]
    boxes = np.concatenate([wrong.boxes, unfound_boxes, right.boxes])
    colors = [RED] * len(wrong) + [WHITE] * len(unfound_boxes) + [GREEN] * len(right)
    captions = [f"{label} {score:.2f}" for label, score, _ in wrong]
    captions += [image.detections.classes[label] for label in unfound_labels]
    captions = captions[:MAX_CAPTIONS]
    captions += [""] * (len(boxes) - len(captions))
    pixels = thumbnail(row)
    scale = [pixels.shape[1] / row.original_width, pixels.shape[0] / row.original_height] * 2
    picture = draw_boxes(pixels, boxes * scale, colors, captions)
    return Photo.of(picture, f"{row.key}: {len(wrong)} wrong, {len(unfound_boxes)} not found")
