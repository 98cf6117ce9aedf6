"""Mosaic augmentation (YOLOv4; Bochkovskiy et al., 2020), made offline: four images around a centre."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from yoloformer.dataset.schema import Row
from yoloformer.support import boxes as geometry
from yoloformer.support import images

WINDOW = 64  # images decoded at a time; each is then used in several mosaics
CENTRE_RANGE = (0.3, 0.7)
SCALE_RANGE = (0.75, 1.25)  # of a tile's longest side, against the mosaic's
QUALITY = 90


def make_mosaics(rows: Sequence[Row], count: int, size: int, name: str, rng: np.random.Generator) -> Iterator[Row]:
    """`count` mosaics of `size` pixels a side, in which each of `rows` is used equally often."""
    made = 0
    seen = 0
    for window in np.array_split(np.arange(len(rows)), math.ceil(len(rows) / WINDOW)):
        members = [rows[index] for index in window]
        seen += len(members)
        wanted = count * seen // len(rows) - made
        if not wanted:
            continue
        decoded = [images.decode_stored(row.image, max(row.width, row.height) / size) for row in members]
        # Each quarter goes through all members in an order of its own, so that all are used equally often.
        order = rng.permutation(len(members))
        shifts = rng.permutation(max(4, len(members)))[:4]
        for position in range(wanted):
            if position and position % len(members) == 0:
                order = rng.permutation(len(members))
            chosen = order[(position + shifts) % len(members)]
            yield _mosaic([(members[i], decoded[i]) for i in chosen], size, f"{name}-{made:05d}", rng)
            made += 1


def _mosaic(tiles: list[tuple[Row, np.ndarray]], size: int, name: str, rng: np.random.Generator) -> Row:
    """What is left of an object that was mostly cut off becomes a crowd region, which the loss ignores."""
    canvas = np.empty((size, size, 3), np.uint8)
    x, y = (rng.uniform(*CENTRE_RANGE, 2) * size).astype(int).tolist()
    mosaic = Row(name, "mosaic", f"{name}.jpg", size, size, size, size, [], [], [], [], [])
    quarters = [(0, 0, x, y), (x, 0, size, y), (0, y, x, size), (x, y, size, size)]
    for (row, pixels), quarter in zip(tiles, quarters, strict=True):
        matrix = _fill(canvas, quarter, row, pixels, rng)
        boxes, visible, sliver = geometry.cut_to(geometry.transform(row.box_array, matrix), quarter)
        for index in np.flatnonzero(visible):
            mosaic.boxes.append(tuple(boxes[index].tolist()))
            mosaic.labels.append(row.labels[index])
            mosaic.difficult.append(row.difficult[index])
            mosaic.crowd.append(row.crowd[index] or bool(sliver[index]))
        mosaic.parts.append(row.key)
    mosaic.area = geometry.area(mosaic.box_array).tolist()
    mosaic.annotation_ids = [None] * len(mosaic.boxes)
    mosaic.image = images.encode_jpeg(canvas, QUALITY)
    return mosaic


def _fill(
    canvas: np.ndarray, quarter: tuple[int, int, int, int], row: Row, pixels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Covers a quarter with a random crop, and returns the matrix from the row's pixels to the canvas."""
    left, top, right, bottom = quarter
    target = np.array([right - left, bottom - top])
    available = np.array(pixels.shape[1::-1])
    scale = max(rng.uniform(*SCALE_RANGE) * len(canvas) / available.max(), (target / available).max())
    crop = np.clip((target / scale).round().astype(int), 1, available)
    start = rng.integers(available - crop + 1)
    cropped = pixels[start[1] : start[1] + crop[1], start[0] : start[0] + crop[0]]
    canvas[top:bottom, left:right] = images.resize(cropped, *target.tolist())
    zoom = target / crop
    return np.column_stack([np.diag(zoom * available / (row.width, row.height)), (left, top) - start * zoom])
