"""Running a detector over the rows of a dataset."""

from collections.abc import Iterable, Iterator
from itertools import islice

from yoloformer import images
from yoloformer.data.classes import match_classes
from yoloformer.data.manifest import Manifest
from yoloformer.data.schema import Row
from yoloformer.evaluation.truth import Truth
from yoloformer.inference.detections import Detections
from yoloformer.inference.detector import Detector

SCORING_CONFIDENCE = 0.001


def detect_rows(detector: Detector, rows: Iterable[Row], manifest: Manifest) -> Iterator[tuple[Truth, Detections]]:
    """Each row's truth and detections, in its original pixels and under the dataset's classes."""
    labels, remaining = match_classes(detector.blueprint.classes, manifest.classes), iter(rows)
    while batch := list(islice(remaining, detector.batch_size)):
        pictures = [images.decode_stored(row.image) for row in batch]
        for row, found in zip(batch, detector.detect(pictures, SCORING_CONFIDENCE, manifest.most_boxes), strict=True):
            scaled = found.scaled_to(row.original_width, row.original_height)
            yield Truth.of(row), scaled.relabelled(manifest.classes, labels)
