"""Reading and writing video a frame at a time. OpenCV takes only local paths, so other files pass through one."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from yoloformer.support.errors import UserError
from yoloformer.support.images import UnreadableImage
from yoloformer.support.storage import Location

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
USUAL_RATE = 25

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # an unreadable file is reported once, by us


def is_video(file: Location) -> bool:
    return file.name.lower().endswith(SUFFIXES)


def read_video(file: Location) -> Iterator[tuple[np.ndarray, float, int]]:
    """Each frame in RGB, with the frames a second and about how many there are."""
    with file.local_copy() as path:
        capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG)
        frames = 0
        try:
            rate = capture.get(cv2.CAP_PROP_FPS)
            length = round(capture.get(cv2.CAP_PROP_FRAME_COUNT))
            while (frame := capture.read()[1]) is not None:
                frames += 1
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), rate if rate > 0 else USUAL_RATE, max(length, frames)
        finally:
            capture.release()
    if not frames:
        raise UnreadableImage


@contextmanager
def writing_video(file: Location, rate: float, width: int, height: int) -> Iterator[Callable[[np.ndarray], object]]:
    """MPEG-4 without sound. It appears at `file` once it is whole."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "video.mp4"
        writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), rate, (width, height))
        if not writer.isOpened():
            raise UserError(f"OpenCV cannot write {file} at {width}x{height}. Add --no-pictures.")
        try:
            yield lambda pixels: writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        finally:
            writer.release()
        with path.open("rb") as source:
            file.copy_from(source)
