"""Boxes and their captions on a picture."""

import colorsys
import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

GOLDEN_TURN = 0.618  # each class's hue lands far from those before it
IGNORED_LABEL = -1
WHITE = (255, 255, 255)
RED = (255, 90, 90)
GREEN = (80, 230, 110)

Color = tuple[int, ...]


def draw_boxes(pixels: np.ndarray, boxes: np.ndarray, colors: Sequence[Color], captions: Sequence[str]) -> Image.Image:
    """Earlier boxes are drawn on top."""
    picture = Image.fromarray(pixels)
    pen = ImageDraw.Draw(picture)
    line = max(1, round(max(picture.size) / 260))
    font = _font(max(10, round(max(picture.size) / 45)))
    items = list(zip(boxes.tolist(), colors, captions, strict=True))[::-1]
    for box, color, _ in items:
        pen.rectangle(box, outline=color, width=line)
    for (x, y, _, _), color, caption in items:
        if caption := " ".join(caption.split()):
            width = font.getlength(caption) + 4
            height = sum(font.getmetrics())
            x = max(0, min(x, picture.width - width))
            y = max(0, y - height)
            pen.rectangle((x, y, x + width, y + height), fill=color)
            pen.text((x + 2, y), caption, fill="black", font=font)
    return picture


def contact_sheet(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    gap = 4
    width = max(picture.width for picture in pictures) + gap
    height = max(picture.height for picture in pictures) + gap
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new("RGB", (columns * width - gap, rows * height - gap), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    return sheet


def class_color(label: int) -> Color:
    if label == IGNORED_LABEL:
        return WHITE
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.25 + label * GOLDEN_TURN) % 1, 0.65, 1))


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's DejaVu, since Pillow's own font has no accents, Greek or Cyrillic. Importing it would be slow."""
    matplotlib = find_spec("matplotlib")
    assert matplotlib and matplotlib.origin
    return ImageFont.truetype(Path(matplotlib.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)
