"""A dataset's images, small enough to go into a page."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from yoloformer.dataset.schema import Row
from yoloformer.pages.render import data_uri
from yoloformer.support import images

PHOTO_SIDE = 416
QUALITY = 80


class Photo(NamedTuple):
    uri: str
    caption: str

    @classmethod
    def of(cls, picture: Image.Image, caption: str) -> "Photo":
        return cls(data_uri("image/jpeg", images.encode_jpeg(np.asarray(picture), QUALITY)), caption)


def thumbnail(row: Row) -> np.ndarray:
    width, height = images.fitted_size(row.width, row.height, PHOTO_SIDE)
    return images.resize(images.decode_stored(row.image, row.width / width), width, height)
