"""A trained network with its pre- and post-processing, which are the same for every back end."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import overload

import numpy as np

from yoloformer.data.boxes import area
from yoloformer.errors import UserError
from yoloformer.inference.attention_maps import attention_maps
from yoloformer.inference.backends import Backend, load_backend
from yoloformer.inference.detections import DISPLAY_CONFIDENCE, Detections
from yoloformer.inference.letterbox import Letterbox, letterbox
from yoloformer.inference.nms import detection_cap, select
from yoloformer.inference.pixels import AnyImage, pixels_of
from yoloformer.storage import Location


class Detector:
    def __init__(self, backend: Backend, image_size: int | None = None) -> None:
        if image_size is not None and image_size not in range(64, 4097, 32):
            raise UserError(f"The image size cannot be {image_size}. Give a multiple of 32, from 64 to 4096.")
        self.backend, self.blueprint = backend, backend.blueprint
        self.classes, self.batch_size = self.blueprint.classes, backend.batch_size
        self.image_size = image_size or self.blueprint.image_size

    @classmethod
    def load(
        cls, model: str | os.PathLike | Location, device: str = "auto", image_size: int | None = None
    ) -> "Detector":
        """`model` is a run, a weights file or an export. `image_size` is the size it was trained at, unless given."""
        return cls(load_backend(Location.of(model), device), image_size)

    @overload
    def __call__(self, images: AnyImage, confidence: float = ...) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[AnyImage], confidence: float = ...) -> list[Detections]: ...

    def __call__(
        self, images: AnyImage | Iterable[AnyImage], confidence: float = DISPLAY_CONFIDENCE
    ) -> Detections | list[Detections]:
        """The detections of one image, or a list of those of several. An array of four dimensions is several."""
        if isinstance(images, AnyImage) and not (isinstance(images, np.ndarray) and images.ndim == 4):
            return next(self.stream([images], confidence))
        return list(self.stream(images, confidence))

    def stream(self, images: Iterable[AnyImage], confidence: float = DISPLAY_CONFIDENCE) -> Iterator[Detections]:
        """Holds one batch at a time, so `images` may be endless."""
        if not 0 <= confidence <= 1:
            raise UserError(f"The confidence cannot be {confidence}. Give a number from 0 to 1.")
        remaining = iter(images)
        while batch := list(islice(remaining, self.batch_size)):
            for image, found in zip(batch, self.detect(list(map(pixels_of, batch)), confidence), strict=True):
                yield replace(found, image=image)

    def detect(self, pictures: Sequence[np.ndarray], confidence: float, most_boxes: int = 0) -> list[Detections]:
        """One batch of (height, width, 3) RGB arrays. `most_boxes` raises the cap for data fuller than training's."""
        return self.detect_letterboxed(
            [letterbox(pixels, self.image_size) for pixels in pictures], confidence, most_boxes
        )

    def detect_letterboxed(
        self, letterboxed: Sequence[tuple[np.ndarray, Letterbox]], confidence: float, most_boxes: int = 0
    ) -> list[Detections]:
        """As `detect`, for a caller that has done its preprocessing ahead of time."""
        canvases, fits = zip(*letterboxed, strict=True)
        cap = detection_cap(max(most_boxes, self.blueprint.most_boxes))
        selected = select(*self.backend(np.stack(canvases)), confidence, self.blueprint.nms_iou, cap)
        results = []
        for fit, (boxes, scores, labels) in zip(fits, selected, strict=True):
            found = Detections(fit.to_image(boxes), scores, labels, self.classes, fit.width, fit.height)
            results.append(found.where(area(found.boxes) > 0))  # not those in the padding
        return results

    def attention_maps(self, image: AnyImage) -> list[np.ndarray]:
        """For each attention block, the share of its value that it lets through at each pixel of the image."""
        return attention_maps(self.backend, pixels_of(image), self.image_size)
