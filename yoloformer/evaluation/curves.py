"""Precision and recall at every confidence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yoloformer.evaluation.voc import Matches


class Curve(NamedTuple):
    """One point for each distinct score, from the highest down."""

    confidence: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, np.finfo(float).tiny)

    def best(self) -> dict[str, float] | None:
        """The point of highest F1. None if nothing was found."""
        if not self.recall.any():
            return None
        index = self.f1.argmax()
        return {name: float(values[index]) for name, values in (self._asdict() | {"f1": self.f1}).items()}


def curves(matches: Sequence[Matches]) -> tuple[Curve, dict[int, Curve]]:
    """Over all detections, and for each class that has a ground-truth box."""
    labels, scores, true_positives, targets = map(np.concatenate, zip(*matches, strict=True))
    order = np.argsort(-scores, kind="stable")
    labels = labels[order]
    scores = scores[order]
    true_positives = true_positives[order]
    by_class = {
        int(label): _curve(scores[labels == label], true_positives[labels == label], boxes)
        for label, boxes in zip(*np.unique(targets, return_counts=True), strict=True)
    }
    return _curve(scores, true_positives, len(targets)), by_class


def _curve(scores: np.ndarray, true_positives: np.ndarray, boxes: int) -> Curve:
    last_of_a_score = np.flatnonzero(np.diff(scores, append=-np.inf))
    recalled = true_positives.cumsum()[last_of_a_score]
    return Curve(scores[last_of_a_score], recalled / (last_of_a_score + 1), recalled / max(1, boxes))
