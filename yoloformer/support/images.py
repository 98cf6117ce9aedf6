"""Image files to and from 8-bit RGB arrays."""

import io
import warnings
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from yoloformer.support.bit_depth import to_rgb_bytes
from yoloformer.support.errors import UserError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
UNREAD_SUFFIXES = (
    ".heic",
    ".heif",
    ".hif",
    ".jxl",
    ".jp2",
    ".gif",
    ".ppm",
    ".pgm",
    ".dng",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
)
"""Of images that we count, and cannot read."""
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
TIFF_MARKS = (b"II*\0", b"MM\0*")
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
    format: str | None
    deep_data: bytes | None = None
    """The file, if it has several bands of more than 8 bits, which Pillow would cut to their highest 8."""

    @classmethod
    def open(cls, data: bytes, name: str) -> "Picture":
        too_large = f"{name} has more than the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into tiles."
        try:
            with warnings.catch_warnings(action="ignore"):  # Pillow's own size limit, and odd EXIF
                try:
                    image = Image.open(io.BytesIO(data), formats=FORMATS)
                except Image.UnidentifiedImageError:
                    if not data.startswith(TIFF_MARKS):
                        raise
                    return cls._of_float_tiff(data, too_large)
                if image.width * image.height > MAX_PIXELS:
                    raise UserError(too_large)
                deep_data = data if _has_deep_bands(image) else None
                return cls(image, image.getexif().get(ExifTags.Base.Orientation, 1), image.format, deep_data)
        except Image.DecompressionBombError:
            raise UserError(too_large) from None
        except (OSError, SyntaxError, ValueError) as error:
            raise UnreadableImage(name) from error

    @classmethod
    def _of_float_tiff(cls, data: bytes, too_large: str) -> "Picture":
        """Pillow opens no TIFF with several bands of floats, though it reads the tags."""
        tags = Image.Exif()
        tags.load(data)
        if tags.get(ExifTags.Base.ImageWidth, 0) * tags.get(ExifTags.Base.ImageLength, 0) > MAX_PIXELS:
            raise UserError(too_large)
        return cls(_decode_deep(data), 1, "TIFF")

    @property
    def is_turned(self) -> bool:
        return self.orientation in range(2, 9)

    @property
    def is_plain_jpeg(self) -> bool:
        return self.format in ("JPEG", "MPO") and self.image.mode == "RGB" and not self.is_turned

    def size(self, upright: bool = True) -> tuple[int, int]:
        width, height = self.image.size
        swapped = self.orientation in UNDO_QUARTER_TURN and upright != self._turns_itself
        return (height, width) if swapped else (width, height)

    @property
    def _turns_itself(self) -> bool:
        """Pillow and OpenCV hand out a TIFF upright, and any other format as it is stored."""
        return self.format == "TIFF"

    def pixels(self, upright: bool = True, shrink: float = 1) -> np.ndarray:
        """(height, width, 3). A JPEG may come out up to `shrink` times smaller, which is quicker."""
        image = self.image
        if self.deep_data:
            image = _decode_deep(self.deep_data)
            if not self._turns_itself:
                image.getexif()[ExifTags.Base.Orientation] = self.orientation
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
    if image.mode.startswith("I") or image.mode == "F":
        return to_rgb_bytes(np.asarray(image))
    if image.has_transparency_data:
        return to_rgb_bytes(np.asarray(image.convert("RGBA")))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _has_deep_bands(image: ImageFile.ImageFile) -> bool:
    return (
        image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in image.tile) and image.format != "BMP"
    )


def _decode_deep(data: bytes) -> Image.Image:
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise UnreadableImage
    if values.ndim == 3 and values.shape[2] >= 3:
        values[..., :3] = values[..., 2::-1].copy()  # from BGR
    return Image.fromarray(to_rgb_bytes(values))


def why_unread(name: str) -> str:
    """For a message about a file that raised `UnreadableImage`."""
    if name.lower().endswith(UNREAD_SUFFIXES):
        return f"is {name.rpartition('.')[2].upper()}, which cannot be read. Convert it to JPEG or PNG."
    return f"is truncated, or is not one of {', '.join(FORMATS)}."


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
