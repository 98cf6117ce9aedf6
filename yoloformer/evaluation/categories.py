"""Which class another tool's category id stands for."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from scipy.optimize import linear_sum_assignment

from yoloformer.dataset.classes import match_classes
from yoloformer.evaluation.ground_truth import GroundTruth
from yoloformer.inference.detections import Detections
from yoloformer.support.boxes import intersections, over_union

ON_A_BOX_IOU = 0.5
MIN_BOXES_AS_EVIDENCE = 3
MIN_SHARE_EXPLAINED = 0.7


def other_meanings(
    scored: Iterable[tuple[GroundTruth, Detections]], meanings: Mapping[str, str], classes: list[str]
) -> dict[str, str] | None:
    """What the ids mean, if the boxes show that `meanings` is wrong. The detections' `classes` are the ids.

    Each ground-truth box votes with the id of the best detection on it. `meanings` is wrong if some one-to-one mapping
    (by the Hungarian method) explains most votes, and at least twice as many as it does.
    """
    votes: Counter[tuple[str, int]] = Counter()
    for ground_truth, detections in scored:
        if not len(detections):
            continue
        shared = intersections(ground_truth.boxes, detections.boxes)
        is_on = over_union(shared, ground_truth.boxes, detections.boxes) >= ON_A_BOX_IOU
        best = np.where(is_on, detections.scores, -np.inf).argmax(1)
        for box in np.flatnonzero(is_on.any(1)):
            votes[detections.classes[detections.labels[best[box]]], ground_truth.labels[box]] += 1
    ids = sorted({category for category, _ in votes}, key=lambda category: (len(category), category))
    table = np.array([[votes[category, label] for label in range(len(classes))] for category in ids])
    if votes.total() < MIN_BOXES_AS_EVIDENCE:
        return None
    assumed = match_classes([meanings[category] for category in ids], classes)
    agreeing = sum(votes[pair] for pair in zip(ids, assumed, strict=True))
    rows, labels = linear_sum_assignment(table, maximize=True)
    explained = table[rows, labels].sum()
    if explained >= max(MIN_SHARE_EXPLAINED * votes.total(), 2 * agreeing):
        return {ids[row]: classes[label] for row, label in zip(rows, labels, strict=True) if table[row, label]}
    return None
