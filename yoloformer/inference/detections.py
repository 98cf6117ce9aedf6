"""What was found in one image."""

import io
import json
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np
from PIL import Image

from yoloformer.inference.pixels import AnyImage, pixels_of
from yoloformer.support.drawing import class_color, draw_boxes
from yoloformer.support.errors import UserError
from yoloformer.support.images import encode_jpeg
from yoloformer.support.storage import Location

DISPLAY_CONFIDENCE = 0.25
MAX_SHOWN = 20
QUALITY = 90


class Detection(NamedTuple):
    label: str
    score: float
    box: tuple[float, float, float, float]
    """x0, y0, x1, y1 in the image's pixels."""


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """What was found in one image. The arrays have a row for each detection, and iterating gives each `Detection`.

    An index gives one `Detection`. A slice, a mask or a list of indexes gives `Detections`.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    """Indexes into `classes`."""
    classes: Sequence[str]
    width: int
    height: int
    image: AnyImage | None = None
    """As it was given to the detector, or the RGB pixels of a video's frame."""
    video: Location | None = None
    frame: int | None = None
    """In `video`, from 0."""

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        for label, score, box in zip(self.labels.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True):
            yield Detection(self.classes[label], score, tuple(box))

    @overload
    def __getitem__(self, index: int | np.integer) -> Detection: ...

    @overload
    def __getitem__(self, index: slice | np.ndarray | list[int] | list[bool]) -> "Detections": ...

    def __getitem__(self, index: Any) -> "Detection | Detections":
        if not isinstance(index, slice | list):
            index = np.asarray(index)
            if index.ndim == 0:
                (detection,) = self[[operator.index(index)]]
                return detection
        return replace(self, boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index])

    def __repr__(self) -> str:
        lines = [f"{len(self)} detections in {self.width}x{self.height} pixels"]
        for label, score, box in self[:MAX_SHOWN]:
            lines.append(f"  {label} {score:.2f} at {[round(corner) for corner in box]}")
        if len(self) > MAX_SHOWN:
            lines.append(f"  and {len(self) - MAX_SHOWN} more")
        return "\n".join(lines)

    def _repr_jpeg_(self) -> bytes | None:
        """What a notebook shows."""
        return None if self.image is None else encode_jpeg(np.asarray(self.draw()), QUALITY)

    def scaled_to(self, width: int, height: int) -> "Detections":
        scale = [width / self.width, height / self.height] * 2
        return replace(self, boxes=self.boxes * scale, width=width, height=height)

    def relabelled(self, classes: Sequence[str], new_labels: Sequence[int]) -> "Detections":
        """Under other classes. `new_labels` has the new index of each old class, or -1 to drop it."""
        labels = np.asarray(new_labels, np.int64)[self.labels]
        return replace(self, labels=labels, classes=classes)[labels >= 0]

    def draw(self, image: AnyImage | None = None) -> Image.Image:
        """On a copy of the image that they were found in."""
        if (image := self.image if image is None else image) is None:
            raise UserError("These detections have no image to be drawn on. Pass one.")
        captions = [f"{label} {score:.2f}" for label, score, _ in self]
        return draw_boxes(pixels_of(image), self.boxes, list(map(class_color, self.labels)), captions)

    def save(self, file: str | os.PathLike | Location) -> None:
        """As JSON if `file` ends in .json, and otherwise drawn, in the format of its suffix."""
        file = Location.of(file)
        stream = io.BytesIO()
        suffix = "." + file.name.rpartition(".")[2].lower()
        if suffix == ".json":
            stream.write(json.dumps(self.as_json()).encode())
        elif kind := Image.registered_extensions().get(suffix):
            self.draw().save(stream, kind, quality=QUALITY)
        else:
            raise UserError(f"Cannot tell a format from {file}. End its name in .jpg, .png or .json.")
        file.write_bytes(stream.getvalue())

    def as_json(self, image: str | None = None) -> dict[str, Any]:
        """A line of `detections.jsonl`."""
        source = self.video or self.image
        if image is None and isinstance(source, str | os.PathLike | Location):
            image = str(Location.of(source))
        detections = [
            {"label": label, "score": round(score, 6), "box": [round(corner, 2) for corner in box]}
            for label, score, box in self
        ]
        line = {"image": image, "width": self.width, "height": self.height, "detections": detections}
        return line if self.frame is None else line | {"frame": self.frame}
