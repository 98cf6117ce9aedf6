"""What was found in one image."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from yoloformer.drawing import class_color, draw_boxes
from yoloformer.errors import UserError
from yoloformer.inference.pixels import AnyImage, pixels_of
from yoloformer.storage import Location

DISPLAY_CONFIDENCE = 0.25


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
    classes: Sequence[str] = field(repr=False)
    width: int
    height: int
    image: AnyImage | None = field(default=None, repr=False)
    """As it was given to the detector."""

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

    def draw(self, image: AnyImage | None = None) -> Image.Image:
        """On a copy of the image that they were found in."""
        if (image := self.image if image is None else image) is None:
            raise UserError("These detections have no image to be drawn on. Pass one.")
        captions = [f"{found.label} {found.score:.2f}" for found in self]
        return draw_boxes(pixels_of(image), self.boxes, list(map(class_color, self.labels)), captions)

    def save(self, file: str | os.PathLike | Location) -> None:
        """As JSON if `file` ends in .json, and otherwise drawn, in the format of its suffix."""
        file, stream = Location.of(file), io.BytesIO()
        suffix = "." + file.name.rpartition(".")[2].lower()
        if suffix == ".json":
            stream.write(json.dumps(self.as_json()).encode())
        elif kind := Image.registered_extensions().get(suffix):
            self.draw().save(stream, kind, quality=90)
        else:
            raise UserError(f"Cannot tell a format from {file}. End its name in .jpg, .png or .json.")
        file.write_bytes(stream.getvalue())

    def as_json(self, image: str | None = None) -> dict[str, Any]:
        """A line of `detections.jsonl`."""
        if image is None and isinstance(self.image, str | os.PathLike | Location):
            image = str(Location.of(self.image))
        found = [{"label": d.label, "score": round(d.score, 6), "box": [round(v, 2) for v in d.box]} for d in self]
        return {"image": image, "width": self.width, "height": self.height, "detections": found}
