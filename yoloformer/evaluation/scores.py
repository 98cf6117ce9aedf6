"""A split's scores under both protocols, and the analysis of their errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from yoloformer.dataset.reader import Dataset
from yoloformer.evaluation import coco, tide, voc
from yoloformer.evaluation.curves import Curve, curves
from yoloformer.evaluation.ground_truth import GroundTruth
from yoloformer.inference.detections import DISPLAY_CONFIDENCE, Detections
from yoloformer.support.results import Displayable
from yoloformer.support.storage import Location
from yoloformer.support.terminal import Block, Table, figure, short


@dataclass(frozen=True)
class ScoredSplit:
    """The ground truth and the detections of each of a split's images."""

    dataset: Dataset
    split: str
    ground_truths: Sequence[GroundTruth]
    detections: Sequence[Detections]
    notes: list[str]

    def pairs(self) -> list[tuple[GroundTruth, Detections]]:
        return list(zip(self.ground_truths, self.detections, strict=True))


@dataclass(frozen=True)
class ErrorAnalysis:
    images: list[tide.ImageErrors]
    overall: Curve
    by_class: dict[int, Curve]
    map_lost: dict[tide.ErrorType, float]

    @classmethod
    def of(cls, scored: ScoredSplit, iou: float) -> Self:
        images = [tide.classify_errors(*pair, iou) for pair in scored.pairs()]
        overall, by_class = curves([image.matches() for image in images])
        return cls(images, overall, by_class, tide.map_lost(images, scored.dataset.classes))

    @property
    def confidence(self) -> float:
        """The threshold of best F1, rounded down so that it keeps the same detections."""
        best = self.overall.best()
        return math.floor(1000 * best["confidence"]) / 1000 if best else DISPLAY_CONFIDENCE


@dataclass(frozen=True, repr=False)
class Scores(Displayable, voc.VocScores):
    """`voc` is the mAP at `iou` as an area, `voc07` the same at 11 points, and `classes` has both for each class."""

    split: str
    iou: float
    coco: dict[str, float | None]
    """COCO's twelve figures. `AP` is mAP50:95."""
    near_copy_share: float
    """Of the split's images, those with a near copy in train."""
    notes: list[str]
    analysis: ErrorAnalysis | None = None
    page: Location | None = None

    @classmethod
    def of(cls, scored: ScoredSplit, iou: float) -> Self:
        manifest = scored.dataset.manifest
        by_voc = voc.score_matches([voc.match(*pair, iou) for pair in scored.pairs()], manifest.classes)
        notes = list(scored.notes)
        if crowded := coco.images_over_the_cap(scored.ground_truths):
            notes.append(
                f"{crowded} images have over {coco.CAP} objects of a class; COCO's cap lowers its figures there."
            )
        return cls(
            images=by_voc.images,
            classes=by_voc.classes,
            split=scored.split,
            iou=iou,
            coco=coco.coco_figures(scored.ground_truths, scored.detections, len(manifest.classes)),
            near_copy_share=manifest.near_copy_share(scored.split),
            notes=notes + manifest.near_copy_notes(scored.split),
        )

    def as_json(self) -> dict[str, Any]:
        """What `eval --json` prints."""
        document = {"split": self.split, "iou": self.iou, **super().as_json()}
        document |= {"coco": self.coco, "near_copy_share": self.near_copy_share, "notes": self.notes}
        if self.analysis:
            document["best_threshold"] = self.analysis.overall.best()
            document["map_lost"] = {tide.STORED_KEYS[error]: lost for error, lost in self.analysis.map_lost.items()}
        return document

    def class_table(self) -> Table:
        at = round(self.iou * 100)
        rows: list[list[object]] = [
            [name, score.boxes, figure(score.voc, "no true box"), figure(score.voc07, "left out")]
            for name, score in self.classes.items()
        ]
        boxes = sum(score.boxes for score in self.classes.values())
        rows.append([f"mAP{at}", boxes, figure(self.voc), figure(self.voc07)])
        return Table(["Class", "Boxes", f"AP{at} area", f"AP{at} 11-point"], rows)

    def summary(self) -> list[Block]:
        blocks: list[Block] = [f"Scores on the {self.split} split, {self.images:,} images\n", self.class_table()]
        for kind in ("AP", "AR"):
            figures = [f"{name} {figure(value, 'n/a')}" for name, value in self.coco.items() if name.startswith(kind)]
            blocks.append("  ".join(["COCO", *figures]))
        blocks += [f"Note: {note}" for note in self.notes]
        if self.page:
            blocks.append(f"Wrote {short(self.page)}")
        return blocks
