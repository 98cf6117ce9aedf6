"""The images that users hand to a detector, as RGB arrays."""

import os

import numpy as np
from PIL import Image, ImageOps

from yoloformer.support import images
from yoloformer.support.bit_depth import to_rgb_bytes
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location

AnyImage = str | os.PathLike | Location | bytes | np.ndarray | Image.Image
"""A path or URI, a file's bytes, an RGB array or a PIL image."""


def pixels_of(image: AnyImage) -> np.ndarray:
    """(height, width, 3) bytes, upright."""
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if isinstance(image, Image.Image):
        return images.to_rgb(ImageOps.exif_transpose(image))
    if not isinstance(image, AnyImage):
        raise UserError(f"A {type(image).__name__} is not an image. Give a path, an RGB array or a PIL image.")
    if isinstance(image, bytes):
        return _decoded(image, "An image")
    if not (file := Location.of(image)).is_file():
        raise UserError(f"{file} is not a file.")
    return _decoded(file.read_bytes(), str(file))


def _decoded(data: bytes, name: str) -> np.ndarray:
    try:
        return images.Picture.open(data, name).pixels()
    except images.UnreadableImage:
        raise UserError(f"{name} {images.why_unread(name)}") from None


def _from_array(array: np.ndarray) -> np.ndarray:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    has_bands = array.ndim == 2 or array.shape[2:] in ((3,), (4,))
    if not array.size or not has_bands or array.dtype not in (np.uint8, np.uint16):
        raise UserError(
            f"An array of shape {array.shape} and type {array.dtype} is not an image. "
            "Give uint8 values of shape (height, width, 3), in RGB order."
        )
    return to_rgb_bytes(array)
