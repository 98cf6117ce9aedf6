"""HTML pages: each is one file that needs no network and runs no script."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from yoloformer import images
from yoloformer.data.schema import Row
from yoloformer.errors import UserError
from yoloformer.storage import Location

PHOTO_SIDE = 416
MARKERS = "osD^v<>PX*"

matplotlib.rcParams["text.parse_math"] = False  # a class may be named $x$


class Photo(NamedTuple):
    uri: str
    caption: str

    @classmethod
    def of(cls, picture: Image.Image, caption: str) -> "Photo":
        return cls(_data_uri("image/jpeg", images.encode_jpeg(np.asarray(picture), 80)), caption)


def thumbnail(row: Row) -> np.ndarray:
    width, height = images.fitted_size(row.width, row.height, PHOTO_SIDE)
    return images.resize(images.decode_stored(row.image, row.width / width), width, height)


def new_chart(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def series_style(index: int, **changes: object) -> dict[str, Any]:
    """Ten colours, and then the same with other markers and dashes."""
    turn = index // 10
    return {
        "color": f"C{index % 10}",
        "marker": MARKERS[turn % len(MARKERS)],
        "linestyle": ("-", "--", ":")[turn % 3],
        **changes,
    }


def chart_uri(figure: Figure) -> str:
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # letters that the font lacks
        figure.savefig(picture, format="png", dpi=150)
    return _data_uri("image/png", picture.getvalue())


def require_replaceable(file: Location, command: str) -> None:
    if file.exists() and f'<meta name="generator" content="yoloformer {command}">'.encode() not in file.read_bytes():
        raise UserError(f"{file} is not from `yoloformer {command}`, and would be overwritten. Give another --out.")


def write_page(template: Path, file: Location, command: str, **content: object) -> None:
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    file.write_bytes(environment.get_template(template.name).render(content, command=command).encode())


def _data_uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
