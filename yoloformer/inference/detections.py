"""What was found in one image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

DISPLAY_CONFIDENCE = 0.3


class Detection(NamedTuple):
    label: str
    score: float
    box: tuple[float, float, float, float]
    """x0, y0, x1, y1 in the image's pixels."""


@dataclass(frozen=True, eq=False)
class Detections:
    """Iterating gives each `Detection`. The arrays hold the same, one row per detection."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    """Indexes into `classes`."""
    classes: Sequence[str]
    width: int
    height: int

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        for label, score, box in zip(self.labels.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True):
            yield Detection(self.classes[label], score, tuple(box))

    def where(self, keep: np.ndarray) -> "Detections":
        return replace(self, boxes=self.boxes[keep], scores=self.scores[keep], labels=self.labels[keep])

    def scaled_to(self, width: int, height: int) -> "Detections":
        scale = [width / self.width, height / self.height] * 2
        return replace(self, boxes=self.boxes * scale, width=width, height=height)

    def relabelled(self, classes: Sequence[str], new_labels: Sequence[int]) -> "Detections":
        """Under other classes. `new_labels` has the new index of each old class, or -1 to drop it."""
        labels = np.asarray(new_labels, np.int64)[self.labels]
        return replace(self, labels=labels, classes=classes).where(labels >= 0)

    def as_json(self, image: str) -> dict[str, Any]:
        """A line of `detections.jsonl`."""
        found = [{"label": d.label, "score": round(d.score, 6), "box": [round(v, 2) for v in d.box]} for d in self]
        return {"image": image, "width": self.width, "height": self.height, "detections": found}
