"""Image files to and from 8-bit RGB arrays."""

import io
import warnings
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from yoloformer.support.errors import UserError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
MAX_PIXELS = 150_000_000
PADDING_GREY = 114
UNDO_QUARTER_TURN = {  # by the EXIF orientations that swap width and height
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
REDUCED_DECODING = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}


class UnreadableImage(Exception):
    """The bytes are not a whole image."""


@dataclass(frozen=True)
class Picture:
    """A user's image file whose header has been read. It can be decoded once."""

    image: Image.Image
    orientation: int

    @classmethod
    def open(cls, data: bytes, name: str) -> "Picture":
        too_large = f"{name} has more than the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into tiles."
        try:
            with warnings.catch_warnings(action="ignore"):  # Pillow's own size limit, and odd EXIF
                image = Image.open(io.BytesIO(data), formats=FORMATS)
                if image.width * image.height > MAX_PIXELS:
                    raise UserError(too_large)
                return cls(image, image.getexif().get(ExifTags.Base.Orientation, 1))
        except Image.DecompressionBombError:
            raise UserError(too_large) from None
        except (OSError, SyntaxError, ValueError) as error:
            raise UnreadableImage(name) from error

    @property
    def is_turned(self) -> bool:
        return self.orientation in range(2, 9)

    @property
    def is_plain_jpeg(self) -> bool:
        return self.image.format in ("JPEG", "MPO") and self.image.mode == "RGB" and not self.is_turned

    def size(self, upright: bool = True) -> tuple[int, int]:
        width, height = self.image.size
        swapped = self.orientation in UNDO_QUARTER_TURN and upright != self._turns_itself
        return (height, width) if swapped else (width, height)

    @property
    def _turns_itself(self) -> bool:
        """Pillow hands out a TIFF upright, and any other format as it is stored."""
        return self.image.format == "TIFF"

    def pixels(self, upright: bool = True, shrink: float = 1) -> np.ndarray:
        """(height, width, 3). A JPEG may come out up to `shrink` times smaller, which is quicker."""
        image = self.image
        try:
            image.draft("RGB", (max(1, int(image.width / shrink)), max(1, int(image.height / shrink))))
            image.load()
        except (OSError, SyntaxError, ValueError) as error:
            raise UnreadableImage from error
        if self.is_turned and upright:
            image = ImageOps.exif_transpose(image)
        elif self.orientation in UNDO_QUARTER_TURN and self._turns_itself:
            image = image.transpose(UNDO_QUARTER_TURN[self.orientation])
        return to_rgb(image)


def to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        white = max(float(values.max()), 1.0 if image.mode == "F" else 65535.0)
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def decode_stored(data: bytes | memoryview, shrink: float = 1) -> np.ndarray:
    """Decodes an image of a dataset, at up to `shrink` times smaller than it is stored."""
    reduced = next((flag for factor, flag in REDUCED_DECODING.items() if factor <= shrink), cv2.IMREAD_COLOR)
    flags = (reduced & ~cv2.IMREAD_COLOR) | cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise UnreadableImage
    return pixels


def encode_jpeg(pixels: np.ndarray, quality: int = 95) -> bytes:
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return encoded.tobytes()


def resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    # Bilinear sampling skips pixels once it shrinks by more than half, and area sampling is several times slower.
    while 2 * width < pixels.shape[1]:
        pixels = cv2.resize(pixels, ((pixels.shape[1] + 1) // 2, (pixels.shape[0] + 1) // 2))
    return cv2.resize(pixels, (width, height))


def fitted_size(width: int, height: int, longest_side: int) -> tuple[int, int]:
    scale = longest_side / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))
