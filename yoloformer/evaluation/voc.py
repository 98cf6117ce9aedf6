"""The Pascal VOC devkit's protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from yoloformer.data.boxes import area, intersections, over_union
from yoloformer.evaluation.truth import Truth
from yoloformer.inference.detections import Detections

ELEVEN_RECALLS = np.arange(11) / 10


class Matches(NamedTuple):
    """All that AP needs of one image. Ignored detections are left out."""

    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray
    wanted: np.ndarray
    """The label of each box that had to be found."""


@dataclass(frozen=True)
class ClassScore:
    boxes: int
    voc: float | None
    """The area under the precision envelope, as since VOC2010. None for a class with no true box."""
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

    def as_json(self) -> dict[str, object]:
        classes = {name: vars(score) for name, score in self.classes.items()}
        return {"images": self.images, "voc": self.voc, "voc07": self.voc07, "classes": classes}


class Claims(NamedTuple):
    """One image's detections, best first, and what became of each."""

    found: Detections
    hits: np.ndarray
    kept: np.ndarray
    """False for a detection that is ignored."""
    claimed: np.ndarray
    """The index of the box of its class that it overlaps most."""


def claim(truth: Truth, found: Detections, threshold: float = 0.5) -> Claims:
    """Each detection claims the box of its class that it overlaps most; only the best claim on a box is a hit.

    A claim on a difficult box is ignored, and so is a miss that lies in a crowd of its class.
    """
    found = found.where(np.argsort(-found.scores, kind="stable"))
    hits, kept, claimed = np.zeros(len(found), bool), np.ones(len(found), bool), np.zeros(len(found), np.int64)
    if len(truth.labels):
        shared = intersections(found.boxes, truth.boxes) * (found.labels[:, None] == truth.labels)
        overlap = over_union(shared, found.boxes, truth.boxes) * ~truth.crowd
        claimed = overlap.argmax(1)
        claims = np.flatnonzero(overlap.max(1) >= threshold)
        hits[claims[np.unique(claimed[claims], return_index=True)[1]]] = True
        if truth.crowd.any():
            own = area(found.boxes)[:, None]
            kept = hits | ~(truth.crowd & (shared > 0) & (shared >= threshold * own)).any(1)
        kept[claims[truth.difficult[claimed[claims]]]] = False
    return Claims(found, hits, kept, claimed)


def match(truth: Truth, found: Detections, threshold: float = 0.5) -> Matches:
    found, hits, kept, _ = claim(truth, found, threshold)
    return Matches(found.labels[kept], found.scores[kept], hits[kept], truth.labels[truth.counted])


def score_matches(matches: Sequence[Matches], classes: Sequence[str]) -> VocScores:
    labels, scores, hits, wanted = map(np.concatenate, zip(*matches, strict=True))
    order = np.lexsort((-scores, labels))
    by_class = np.split(hits[order], np.searchsorted(labels[order], np.arange(1, len(classes))))
    counts = np.bincount(wanted, minlength=len(classes)).tolist()
    return VocScores(len(matches), dict(zip(classes, map(_class_score, by_class, counts), strict=True)))


def _class_score(hits: np.ndarray, boxes: int) -> ClassScore:
    if not boxes:
        return ClassScore(0, None, None)
    # Recall rises only at a hit, and precision peaks there, so the other points of the curve do not matter.
    found = np.arange(1, hits.sum() + 1)
    envelope = np.maximum.accumulate((found / (np.flatnonzero(hits) + 1))[::-1])[::-1]
    at_eleven = np.append(envelope, 0)[np.searchsorted(found / boxes, ELEVEN_RECALLS)]
    return ClassScore(boxes, float(envelope.sum() / boxes), float(at_eleven.mean()))


def _mean(values: list[float | None]) -> float:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else 0.0
