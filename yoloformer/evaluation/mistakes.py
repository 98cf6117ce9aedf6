"""Why a detector loses mAP. The kinds of error and their mending follow TIDE (Bolya et al., 2020)."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from yoloformer.data.boxes import intersections, over_union
from yoloformer.evaluation.truth import Truth
from yoloformer.evaluation.voc import Matches, claim, score_matches
from yoloformer.inference.detections import Detections

NEAR = 0.1  # less overlap than this is no attempt at a box


class Kind(IntEnum):
    HIT = 0
    CLASS = 1
    PLACE = 2
    DUPLICATE = 3
    BACKGROUND = 4
    MISS = 5


MEANINGS = {
    Kind.CLASS: "On an object of another class",
    Kind.PLACE: "The right class, with too little overlap",
    Kind.DUPLICATE: "On an object that was already found",
    Kind.BACKGROUND: "On no object, or wrong in both class and place",
    Kind.MISS: "An object with no detection on or near it",
}


class Judged(NamedTuple):
    """One image's detections, best first and less the ignored ones."""

    truth: Truth
    found: Detections
    kinds: np.ndarray
    targets: np.ndarray
    """The true box that each is on or near, or -1."""

    def above(self, confidence: float) -> "Judged":
        keep = self.found.scores >= confidence
        return Judged(self.truth, self.found.where(keep), self.kinds[keep], self.targets[keep])

    def not_reached_by(self, *kinds: Kind) -> np.ndarray:
        """Which of the boxes to be found have no detection of these kinds."""
        left = self.truth.counted
        left[self.targets[np.isin(self.kinds, kinds)]] = False
        return left

    @property
    def missed(self) -> np.ndarray:
        return self.not_reached_by(Kind.HIT, Kind.CLASS, Kind.PLACE)

    def matches(self, mended: Kind | None = None) -> Matches:
        """As if the errors of one kind had not been made."""
        labels, hits, wanted = self.found.labels.copy(), self.kinds == Kind.HIT, self.truth.counted
        if mended in (Kind.CLASS, Kind.PLACE):  # the best attempt at each unfound box becomes its hit
            attempts = np.flatnonzero(self.kinds == mended)
            attempts = attempts[self.not_reached_by(Kind.HIT)[self.targets[attempts]]]
            best = attempts[np.unique(self.targets[attempts], return_index=True)[1]]
            hits[best], labels[best] = True, self.truth.labels[self.targets[best]]
        elif mended == Kind.MISS:
            wanted &= ~self.missed
        keep = hits | (self.kinds != mended)
        return Matches(labels[keep], self.found.scores[keep], hits[keep], self.truth.labels[wanted])


def judge(truth: Truth, found: Detections, threshold: float) -> Judged:
    found, hits, kept, claimed = claim(truth, found, threshold)
    kinds, targets = np.full(len(found), Kind.BACKGROUND), np.full(len(found), -1)
    if truth.counted.any():
        overlap = over_union(intersections(found.boxes, truth.boxes), found.boxes, truth.boxes) * truth.counted
        same = found.labels[:, None] == truth.labels
        # Later rules win.
        for kind, among, least in (
            (Kind.PLACE, same, NEAR),
            (Kind.CLASS, ~same, threshold),
            (Kind.DUPLICATE, same, threshold),
        ):
            applies = (overlap * among).max(1) >= least
            kinds[applies], targets[applies] = kind, (overlap * among).argmax(1)[applies]
        kinds[hits], targets[hits] = Kind.HIT, claimed[hits]
    return Judged(truth, found.where(kept), kinds[kept], targets[kept])


def map_lost(images: Sequence[Judged], classes: Sequence[str]) -> dict[Kind, float]:
    """What mAP would gain if each kind alone were mended. A class whose every box was missed stays at 0."""

    def total(mended: Kind | None) -> float:
        return sum(
            s.voc or 0 for s in score_matches([image.matches(mended) for image in images], classes).classes.values()
        )

    present = len({label for image in images for label in image.truth.labels[image.truth.counted].tolist()})
    as_it_is = total(None)
    return {kind: (total(kind) - as_it_is) / max(1, present) for kind in MEANINGS}


def error_counts(images: Sequence[Judged]) -> dict[Kind, int]:
    counts = np.bincount(np.concatenate([image.kinds for image in images]), minlength=len(Kind))
    counts[Kind.MISS] = sum(image.missed.sum() for image in images)
    return {kind: int(counts[kind]) for kind in MEANINGS}


def confusion(images: Sequence[Judged], classes: int) -> np.ndarray:
    """True class by detected class, with each box and detection counted once. The last of both is the background."""
    table = np.zeros((classes + 1, classes + 1), np.int64)
    for image in images:
        on_a_box = np.flatnonzero(image.kinds <= Kind.CLASS)
        on_a_box = on_a_box[np.argsort(image.kinds[on_a_box], kind="stable")]  # a hit comes before a wrong class
        boxes, first = np.unique(image.targets[on_a_box], return_index=True)
        true = np.full(len(image.found), classes)
        true[on_a_box[first]] = image.truth.labels[boxes]
        np.add.at(table, (true, image.found.labels), 1)
        np.add.at(table, (image.truth.labels[image.not_reached_by(Kind.HIT, Kind.CLASS)], classes), 1)
    return table
