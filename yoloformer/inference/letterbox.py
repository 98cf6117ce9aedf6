"""Fitting an image into the network's square input, and mapping boxes back out of it."""

from dataclasses import dataclass

import numpy as np

from yoloformer.support import images


@dataclass(frozen=True)
class Letterbox:
    """The scale and padding that were really applied, after rounding to whole pixels."""

    width: int
    height: int
    fitted_width: int
    fitted_height: int
    left: int
    top: int

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        scale = np.array([self.width / self.fitted_width, self.height / self.fitted_height] * 2)
        return ((boxes - [self.left, self.top] * 2) * scale).clip(0, [self.width, self.height] * 2)


def letterbox(pixels: np.ndarray, size: int) -> tuple[np.ndarray, Letterbox]:
    height, width = pixels.shape[:2]
    fitted_width, fitted_height = images.fitted_size(width, height, size)
    left = (size - fitted_width) // 2
    top = (size - fitted_height) // 2
    canvas = np.full((size, size, 3), images.PADDING_GREY, np.uint8)
    canvas[top : top + fitted_height, left : left + fitted_width] = images.resize(pixels, fitted_width, fitted_height)
    return canvas, Letterbox(width, height, fitted_width, fitted_height, left, top)
