"""From a stored row to a training sample, under one of the named policies."""

from typing import NamedTuple

import numpy as np

from yoloformer.config import AugmentConfig
from yoloformer.dataset.schema import Row
from yoloformer.loading import color, geometry
from yoloformer.loading.geometry import crop, flip, rotate, translate, zoom_out
from yoloformer.loading.sampler import Stream, generator
from yoloformer.support import boxes as box_geometry

GEOMETRIC_OPS: dict[str, tuple[geometry.Op, ...]] = {
    "none": (),
    "simple": (translate, crop),
    "basic": (translate, crop, zoom_out, flip),
    "randaugment": (translate, crop, zoom_out, flip, rotate),
    "augmix": (translate, crop, zoom_out, flip, rotate),
}
MAX_MAGNITUDE = 30
MAX_SEVERITY = 10


class Sample(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    ignored_regions: np.ndarray


def augment(row: Row, config: AugmentConfig, size: int, seed: int, step: int, place: int) -> Sample:
    """The sample at `place` in the global batch of `step`."""
    rng = generator(seed, Stream.GEOMETRY, step, place)
    matrix = geometry.draw_matrix(GEOMETRIC_OPS[config.policy], config.rotation, row.width, row.height, size, rng)
    image, matrix = geometry.resample(row.image, row.width, row.height, matrix, size)
    boxes, visible, sliver = box_geometry.cut_to(box_geometry.transform(row.box_array, matrix), (0, 0, size, size))
    ignored = sliver | np.array(row.crowd, bool)
    learned = visible & ~ignored
    image = _recolor(image, config, generator(seed, Stream.COLOR, step, place))
    return Sample(image, boxes[learned], np.array(row.labels, np.int64)[learned], boxes[visible & ignored])


def _recolor(image: np.ndarray, config: AugmentConfig, rng: np.random.Generator) -> np.ndarray:
    strength = config.magnitude / MAX_MAGNITUDE
    match config.policy:
        case "none":
            return image
        case "simple" | "basic":
            return color.jitter(image, strength, rng, config.keep_colors, saturate=config.policy == "basic")
        case "randaugment":
            return color.rand_augment(image, color.color_ops(config.keep_colors), config.ops, strength, rng)
        case "augmix":
            return color.augmix(image, color.color_ops(config.keep_colors), config.severity / MAX_SEVERITY, rng)
