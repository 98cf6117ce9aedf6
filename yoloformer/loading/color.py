"""Colour augmentation, and the two policies that combine its ops. The only module that imports albumentations.

Its functions are called with our own random draws, which keeps a sample a pure function of its seed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np
from albumentations.augmentations.dropout import functional as dropout
from albumentations.augmentations.pixel import functional as pixel

from yoloformer.support.images import PADDING_GREY

Op = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
"""Takes an image and a strength from 0 to 1."""

# Shares of the colour wheel.
MAX_HUE_TURN = 0.3
SAFE_HUE_TURN = 0.015
MAX_GAIN = 0.9
AUGMIX_CHAINS = 3
AUGMIX_DEPTH = 3
RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
YIQ_TO_RGB = np.linalg.inv(RGB_TO_YIQ)


def jitter(
    image: np.ndarray, strength: float, rng: np.random.Generator, keep_colors: bool, saturate: bool = True
) -> np.ndarray:
    """Brightness, contrast, saturation and hue as one matrix, and so as one pass over the image."""
    brightness, contrast, saturation = 1 + rng.uniform(-1, 1, 3) * MAX_GAIN * strength
    turn = min(MAX_HUE_TURN * strength, SAFE_HUE_TURN if keep_colors else 1)
    angle = 2 * math.pi * rng.uniform(-turn, turn)
    cos, sin = np.array([math.cos(angle), math.sin(angle)]) * (saturation if saturate else 1)
    mixing = YIQ_TO_RGB @ np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ RGB_TO_YIQ
    offset = np.full(3, brightness * (1 - contrast) * PADDING_GREY)
    matrix = np.column_stack([brightness * contrast * mixing, offset]).astype(np.float32)
    return pixel.linear_transformation_rgb(image, matrix)


def posterize(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    return pixel.posterize(image, min(7, 8 - round(4 * strength)))


def solarize(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    return pixel.solarize(image, 1 - strength)


def invert(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    return pixel.invert(image)


def sharpen(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    kernel = np.full((3, 3), -strength / 4, np.float32)
    kernel[1, 1] = 1 + 2 * strength
    return pixel.convolve(image, kernel)


def cutout(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    side = round(len(image) * strength / 3)
    x, y = rng.integers(len(image) - side + 1, size=2)
    return dropout.cutout(image, np.array([[x, y, x + side, y + side]]), PADDING_GREY, rng)


def color_ops(keep_colors: bool) -> list[Op]:
    ops: list[Op] = [partial(jitter, keep_colors=keep_colors), posterize, sharpen, cutout]
    return ops if keep_colors else [*ops, solarize, invert]


def rand_augment(
    image: np.ndarray, ops: Sequence[Op], count: int, strength: float, rng: np.random.Generator
) -> np.ndarray:
    """RandAugment (Cubuk et al., 2020): `count` ops, drawn evenly, all at one strength."""
    for index in rng.integers(len(ops), size=count):
        image = ops[index](image, strength, rng)
    return image


def augmix(image: np.ndarray, ops: Sequence[Op], severity: float, rng: np.random.Generator) -> np.ndarray:
    """AugMix (Hendrycks et al., 2020), without its consistency loss.

    It blends three random chains of ops by Dirichlet weights, and the blend with the original by a Beta weight.
    """
    weights = rng.dirichlet(np.ones(AUGMIX_CHAINS)) * rng.beta(1, 1)
    mixed = image
    total = 1 - weights.sum()
    for weight in weights:
        chain = image
        for index in rng.integers(len(ops), size=rng.integers(1, AUGMIX_DEPTH + 1)):
            chain = ops[index](chain, rng.uniform(0.01, 1) * severity, rng)
        total += weight
        mixed = cv2.addWeighted(mixed, 1 - weight / total, chain, weight / total, 0)
    return mixed
