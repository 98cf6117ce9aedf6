"""A trained network with its pre- and post-processing, which are the same for every back end."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple, overload

import numpy as np

from yoloformer.inference.attention_maps import attention_maps
from yoloformer.inference.backends import Backend, load_backend
from yoloformer.inference.detections import DISPLAY_CONFIDENCE, Detections
from yoloformer.inference.letterbox import Letterbox, letterbox
from yoloformer.inference.nms import detection_cap, select
from yoloformer.inference.pixels import AnyImage, pixels_of
from yoloformer.inference.video import DamagedVideo, is_video, read_video
from yoloformer.model.spec import require_image_size
from yoloformer.support.boxes import area
from yoloformer.support.errors import UserError
from yoloformer.support.images import UnreadableImage
from yoloformer.support.storage import Location


class Origin(NamedTuple):
    image: AnyImage
    video: Location | None = None
    frame: int | None = None


class Detector:
    """Finds objects in images and videos. `Detector.load` makes one."""

    def __init__(self, backend: Backend, image_size: int | None = None) -> None:
        if image_size is not None:
            require_image_size(image_size, backend.spec)
        self.backend = backend
        self.spec = backend.spec
        self.classes = self.spec.classes
        self.batch_size = backend.batch_size
        self.image_size = image_size or self.spec.image_size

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
        given: Any = [images] if _is_one(images) else images
        results = list(self.stream(map(_refusing_videos, given), confidence))
        return results[0] if _is_one(images) else results

    def stream(
        self, sources: AnyImage | Iterable[AnyImage], confidence: float = DISPLAY_CONFIDENCE
    ) -> Iterator[Detections]:
        """The detections of each image, and of each frame of a video's path or URI.

        It holds one batch at a time, so `sources` may be endless.
        """
        if not 0 <= confidence <= 1:
            raise UserError(f"The confidence cannot be {confidence}. Give a number from 0 to 1.")
        given: Any = [sources] if _is_one(sources) else sources
        origins = chain.from_iterable(map(_origins, given))
        while batch := list(islice(origins, self.batch_size)):
            results = self.detect([pixels_of(origin.image) for origin in batch], confidence)
            for origin, detections in zip(batch, results, strict=True):
                yield replace(detections, image=origin.image, video=origin.video, frame=origin.frame)

    def detect(self, pictures: Sequence[np.ndarray], confidence: float, max_boxes: int = 0) -> list[Detections]:
        """One batch of (height, width, 3) RGB arrays. `most_boxes` raises the cap for data fuller than training's."""
        return self.detect_letterboxed(
            [letterbox(pixels, self.image_size) for pixels in pictures], confidence, max_boxes
        )

    def detect_letterboxed(
        self, letterboxed: Sequence[tuple[np.ndarray, Letterbox]], confidence: float, max_boxes: int = 0
    ) -> list[Detections]:
        """As `detect`, for a caller that has done its preprocessing ahead of time."""
        canvases, fits = zip(*letterboxed, strict=True)
        cap = detection_cap(max(max_boxes, self.spec.max_boxes))
        all_boxes, all_scores = self.backend(np.stack(canvases))
        selected = select(all_boxes, all_scores, confidence, self.spec.nms_iou, cap)
        results = []
        for fit, (boxes, scores, labels) in zip(fits, selected, strict=True):
            detections = Detections(fit.to_image(boxes), scores, labels, self.classes, fit.width, fit.height)
            results.append(detections[area(detections.boxes) > 0])  # not those in the padding
        return results

    def attention_maps(self, image: AnyImage) -> list[np.ndarray]:
        """For each attention block, the share of its value that it lets through at each pixel of the image."""
        return attention_maps(self.backend, pixels_of(image), self.image_size)


def _is_one(images: object) -> bool:
    """What cannot be iterated counts as one, so that `pixels_of` says what is wrong with it."""
    if isinstance(images, np.ndarray):
        return images.ndim != 4
    return isinstance(images, AnyImage) or not isinstance(images, Iterable)


def _video_at(source: AnyImage) -> Location | None:
    if isinstance(source, str | os.PathLike | Location) and is_video(file := Location.of(source)):
        return file
    return None


def _refusing_videos(image: AnyImage) -> AnyImage:
    if video := _video_at(image):
        raise UserError(f"{video} is a video. Go through its frames with `for detections in detector.stream(...)`.")
    return image


def _origins(source: AnyImage) -> Iterator[Origin]:
    video = _video_at(source)
    if video is None:
        yield Origin(source)
        return
    if not video.is_file():
        raise UserError(f"{video} is not a file.")
    try:
        for frame in read_video(video):
            yield Origin(frame.pixels, video, frame.number)
    except DamagedVideo as damage:  # not raised, which would lose the frames of the batch in hand
        warnings.warn(f"{video}: {damage}", stacklevel=1)
    except UnreadableImage:
        raise UserError(f"{video} is truncated, or is not a video.") from None
