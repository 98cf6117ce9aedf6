"""Geometric augmentation. Each op is a matrix, so any chain of them costs one resampling.

Ops act on a canvas that runs from -0.5 to 0.5 on both axes.
"""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from yoloformer.support import images

OP_CHANCE = 0.5
MAX_SHIFT = 0.15
MIN_CROP = 0.65
MIN_ZOOM = 0.6
IDENTITY = np.eye(3)


def _affine(scale: float | np.ndarray, shift: float | np.ndarray = 0.0) -> np.ndarray:
    matrix = IDENTITY.copy()
    np.fill_diagonal(matrix[:2, :2], scale)
    matrix[:2, 2] = shift
    return matrix


def translate(rng: np.random.Generator, degrees: float) -> np.ndarray:
    return _affine(1, rng.uniform(-MAX_SHIFT, MAX_SHIFT, 2))


def crop(rng: np.random.Generator, degrees: float) -> np.ndarray:
    zoom = 1 / rng.uniform(MIN_CROP, 1)
    return _affine(zoom, rng.uniform(-0.5, 0.5, 2) * (zoom - 1))


def zoom_out(rng: np.random.Generator, degrees: float) -> np.ndarray:
    zoom = rng.uniform(MIN_ZOOM, 1)
    return _affine(zoom, rng.uniform(-0.5, 0.5, 2) * (1 - zoom))


def flip(rng: np.random.Generator, degrees: float) -> np.ndarray:
    return _affine(np.array([-1, 1]))


def rotate(rng: np.random.Generator, degrees: float) -> np.ndarray:
    """The paper's constrained rotation: shrunk so that no corner leaves the canvas."""
    angle = math.radians(rng.uniform(-degrees, degrees))
    cos = math.cos(angle)
    sin = math.sin(angle)
    return _affine(1 / (abs(cos) + abs(sin))) @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


Op = Callable[[np.random.Generator, float], np.ndarray]


def draw_matrix(
    ops: Sequence[Op], degrees: float, width: int, height: int, size: int, rng: np.random.Generator
) -> np.ndarray:
    """From an image's pixels to the input's: a letterbox, then each op with probability one half, in random order."""
    longest = max(width, height)
    matrix = _affine(1 / longest, np.array([-width, -height]) / (2 * longest))
    for index in rng.permutation(len(ops)):
        if rng.random() < OP_CHANCE:
            matrix = ops[index](rng, degrees) @ matrix
    return _affine(size, size / 2) @ matrix


def resample(data: bytes, width: int, height: int, matrix: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The stored image on a square canvas, and the matrix that was really applied, which snaps to whole pixels."""
    shrink = 1 / math.hypot(matrix[0, 0], matrix[1, 0])
    pixels = images.decode_stored(data, shrink)
    reduction = 2 ** round(math.log2(max(width, height) / max(pixels.shape[:2])))
    matrix = matrix @ _affine(reduction)
    if matrix[0, 1] == 0:
        canvas, matrix = _resize_and_paste(pixels, matrix, size)
    else:
        # OpenCV puts whole coordinates at pixel centres, and we put them at pixel corners.
        centred = _affine(1, -0.5) @ matrix @ _affine(1, 0.5)
        canvas = cv2.warpAffine(pixels, centred[:2], (size, size), borderValue=(images.PADDING_GREY,) * 3)
    return canvas, matrix @ _affine(1 / reduction)


def _resize_and_paste(pixels: np.ndarray, matrix: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Several times quicker than a warp, and it touches only the part of the image that will be seen."""
    is_mirrored = matrix[0, 0] < 0
    mirror = _affine(np.array([-1, 1]), np.array([size, 0])) if is_mirrored else IDENTITY
    matrix = mirror @ matrix
    scale = matrix.diagonal()[:2]
    shift = matrix[:2, 2]
    height, width = pixels.shape[:2]
    extent = np.array([width, height])
    # The x and y of two corners: `first` and `last` of what is seen of the image, and `start` and `end` on the canvas.
    first = _whole_pixels(-shift / scale, extent)
    last = _whole_pixels((size - shift) / scale, extent)
    start = _whole_pixels(first * scale + shift, size)
    end = _whole_pixels(last * scale + shift, size)
    canvas = np.full((size, size, 3), images.PADDING_GREY, np.uint8)
    if (last <= first).any() or (end <= start).any():
        return canvas, _affine(1, 2.0 * size)  # nothing is seen, so no box may be
    visible = pixels[first[1] : last[1], first[0] : last[0]]
    canvas[start[1] : end[1], start[0] : end[0]] = images.resize(visible, *(end - start).tolist())
    scale = (end - start) / (last - first)
    applied = mirror @ _affine(scale, start - first * scale)
    if is_mirrored:
        return cv2.flip(canvas, 1), applied
    return canvas, applied


def _whole_pixels(point: np.ndarray, limit: int | np.ndarray) -> np.ndarray:
    return point.round().clip(0, limit).astype(int)
