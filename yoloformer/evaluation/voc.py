"""Average precision (AP) and its mean over classes (mAP), by the Pascal VOC devkit's protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from yoloformer.evaluation.ground_truth import GroundTruth
from yoloformer.inference.detections import Detections
from yoloformer.support.boxes import area, intersections, over_union

ELEVEN_RECALLS = np.arange(11) / 10


class Matches(NamedTuple):
    """All that AP needs of one image. Ignored detections are left out."""

    labels: np.ndarray
    scores: np.ndarray
    true_positives: np.ndarray
    targets: np.ndarray
    """The label of each ground-truth box that had to be found."""


@dataclass(frozen=True)
class ClassScore:
    boxes: int
    voc: float | None
    """The area under the precision envelope, as since VOC2010. None for a class with no ground-truth box."""
    voc07: float | None
    """Its mean at eleven recalls."""


@dataclass(frozen=True)
class VocScores:
    images: int
    classes: dict[str, ClassScore]

    @property
    def voc(self) -> float:
        return _mean([score.voc for score in self.classes.values()])

    @property
    def voc07(self) -> float:
        return _mean([score.voc07 for score in self.classes.values()])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "VocScores":
        return cls(stored["images"], {name: ClassScore(**score) for name, score in stored["classes"].items()})

    def as_json(self) -> dict[str, Any]:
        classes = {name: vars(score) for name, score in self.classes.items()}
        return {"images": self.images, "voc": self.voc, "voc07": self.voc07, "classes": classes}


class Assignment(NamedTuple):
    """One image's detections, best first, and what became of each."""

    detections: Detections
    true_positives: np.ndarray
    kept: np.ndarray
    """False for a detection that is ignored."""
    nearest: np.ndarray
    """The index of the ground-truth box of its class that it overlaps most."""


def assign(ground_truth: GroundTruth, detections: Detections, threshold: float = 0.5) -> Assignment:
    """The devkit's greedy matching (Everingham et al., 2010).

    Each detection claims the box of its class that it overlaps most, if their IoU reaches `threshold`. The claim of
    highest score on a box is a true positive, and the others are false positives. A claim on a difficult box is
    ignored. So is a false positive that lies in a crowd of its class, as in COCO's protocol.
    """
    detections = detections[np.argsort(-detections.scores, kind="stable")]
    true_positives = np.zeros(len(detections), bool)
    kept = np.ones(len(detections), bool)
    if not len(ground_truth.labels):
        return Assignment(detections, true_positives, kept, np.zeros(len(detections), np.int64))

    same_class = detections.labels[:, None] == ground_truth.labels
    shared = intersections(detections.boxes, ground_truth.boxes) * same_class
    overlap = over_union(shared, detections.boxes, ground_truth.boxes) * ~ground_truth.crowd
    nearest = overlap.argmax(1)
    claims = np.flatnonzero(overlap.max(1) >= threshold)
    _, first_on_each_box = np.unique(nearest[claims], return_index=True)
    true_positives[claims[first_on_each_box]] = True
    if ground_truth.crowd.any():
        mostly_inside = (shared > 0) & (shared >= threshold * area(detections.boxes)[:, None])
        kept = true_positives | ~(ground_truth.crowd & mostly_inside).any(1)
    kept[claims[ground_truth.difficult[nearest[claims]]]] = False
    return Assignment(detections, true_positives, kept, nearest)


def match(ground_truth: GroundTruth, detections: Detections, threshold: float = 0.5) -> Matches:
    detections, true_positives, kept, _ = assign(ground_truth, detections, threshold)
    targets = ground_truth.labels[ground_truth.counted]
    return Matches(detections.labels[kept], detections.scores[kept], true_positives[kept], targets)


def score_matches(matches: Sequence[Matches], classes: Sequence[str]) -> VocScores:
    labels, scores, true_positives, targets = map(np.concatenate, zip(*matches, strict=True))
    order = np.lexsort((-scores, labels))
    by_class = np.split(true_positives[order], np.searchsorted(labels[order], np.arange(1, len(classes))))
    counts = np.bincount(targets, minlength=len(classes)).tolist()
    return VocScores(len(matches), dict(zip(classes, map(_class_score, by_class, counts), strict=True)))


def precision_envelope(precision: np.ndarray) -> np.ndarray:
    """Interpolated precision: at each point along the first axis, the highest from there on."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def _class_score(true_positives: np.ndarray, boxes: int) -> ClassScore:
    if not boxes:
        return ClassScore(0, None, None)
    # Recall rises only at a true positive, and precision peaks there, so the curve's other points do not matter.
    recalled = np.arange(1, true_positives.sum() + 1)
    envelope = precision_envelope(recalled / (np.flatnonzero(true_positives) + 1))
    at_eleven = np.append(envelope, 0)[np.searchsorted(recalled / boxes, ELEVEN_RECALLS)]
    return ClassScore(boxes, float(envelope.sum() / boxes), float(at_eleven.mean()))


def _mean(values: list[float | None]) -> float:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else 0.0
