"""Reading and writing video a frame at a time. OpenCV takes only local paths, so other files pass through one."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from yoloformer.support.errors import UserError
from yoloformer.support.images import UnreadableImage
from yoloformer.support.storage import Location

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".mts")
USUAL_RATE = 25
MAX_FAILURES_IN_A_ROW = 1000
MIN_SHARE_OF_STATED_LENGTH = 0.95  # some containers give only a duration, from which the length is a guess

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # an unreadable file is reported once, by us


def is_video(file: Location) -> bool:
    return file.name.lower().endswith(SUFFIXES)


class VideoFrame(NamedTuple):
    pixels: np.ndarray
    """RGB."""
    number: int
    """From 0. A damaged frame keeps its number to itself."""
    rate: float
    """Frames a second."""
    length: int
    """About how many frames the video has."""


class DamagedVideo(UserError):
    """Raised after the last frame that could be read."""


def read_video(file: Location) -> Iterator[VideoFrame]:
    """Goes on past damaged frames. OpenCV reports one as it does the end, so only a later frame tells them apart."""
    with file.local_copy() as path:
        capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG)
        rate = capture.get(cv2.CAP_PROP_FPS)
        length = round(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        read = 0
        failures = 0
        passed = 0
        try:
            while failures < MAX_FAILURES_IN_A_ROW:
                _, frame = capture.read()
                if frame is None:
                    failures += 1
                    continue
                read += 1
                passed += failures + 1
                failures = 0
                pixels = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
                yield VideoFrame(pixels, passed - 1, rate if rate > 0 else USUAL_RATE, max(length, passed))
        finally:
            capture.release()
    if not read:
        raise UnreadableImage
    if read < passed or read < MIN_SHARE_OF_STATED_LENGTH * length - 1:
        raise DamagedVideo(
            f"It is damaged or cut short, and only {read:,} of its {max(length, passed):,} frames were read."
        )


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
