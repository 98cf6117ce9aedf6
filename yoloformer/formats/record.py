"""The one record type that every reader produces."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from yoloformer.formats.findings import Findings
from yoloformer.formats.listing import Listing
from yoloformer.support.errors import UserError

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
MAX_BOXES_PER_IMAGE = 20_000
SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Object(Struct, array_like=True, gc=False):
    name: str
    box: tuple[float, float, float, float]
    """x0, y0, x1, y1 in continuous 0-based pixels, or in shares of the image if the record is `relative`."""
    difficult: bool = False
    crowd: bool = False
    area: float | None = None
    """COCO's own area, which is that of the mask."""
    id: str | None = None


class Record(Struct, array_like=True, gc=False):
    path: str
    """The image, relative to its source's root."""
    split: Split
    objects: list[Object]
    size: tuple[float, float] | None = None
    """Width and height as the annotation gives them, with zeros for none; None if its format has no size."""
    relative: bool = False
    id: str | None = None
    """COCO's image id as JSON, which keeps a number apart from a string."""


@dataclass
class Source:
    """One labelled collection. Nothing but its class list is read until `read` is iterated."""

    format: str
    listing: Listing
    read: Callable[[Findings], Iterator[Record]]
    folder: str = ""
    """Where it lies below the root, if the root holds several."""
    name: str = ""
    has_test_split: bool = False
    classes: list[str] = field(default_factory=list)
    """The classes that it declares, in its own order. Complete once `read` has ended."""
    category_ids: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each split, COCO's category ids as JSON and their names. Complete once `read` has ended."""


def split_named_in(path: str) -> Split | None:
    """The split that a relative path speaks of, by its last such word: `instances_val2017.json`, `valid/images`."""
    words = re.findall(r"[a-z]+", path.lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def finite_number(text: str | None, where: str) -> float:
    try:
        number = float(text or "")
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{where}: expected a number such as 12 or 0.5, and found {(text or '')[:40]!r}.")
    return number
