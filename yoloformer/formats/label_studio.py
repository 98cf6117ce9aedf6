"""Label Studio's JSON and JSON-MIN exports. Its predictions are a model's guesses, and are never read as labels."""

import cmath
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from yoloformer.formats.coco import decode_json
from yoloformer.formats.entries import Entry, bounds, records_of
from yoloformer.formats.findings import Cause, Findings
from yoloformer.formats.listing import Listing, as_posix, name_of, suffix_of
from yoloformer.formats.pairing import Label
from yoloformer.formats.record import Box, Object, Record, Source
from yoloformer.formats.split_names import split_named_in
from yoloformer.support import images
from yoloformer.support.errors import UserError

MARK = re.compile(rb'"(rectanglelabels|polygonlabels|from_name|was_cancelled|annotator|file_upload)"')
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class Region(Struct):
    """In percent of the image. A rectangle turns clockwise about its first corner."""

    x: float | None = None
    y: float = 0
    width: float | None = None
    height: float | None = None
    rotation: float | None = 0
    points: list[tuple[float, float]] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    labels: list[str] = []
    original_width: float | None = None
    original_height: float | None = None


class Result(Struct):
    id: str | int | None = None
    type: str = ""
    value: dict[str, Any] = {}
    original_width: float | None = None
    original_height: float | None = None


class Annotation(Struct):
    result: list[Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


def find(listing: Listing, only: str | None = None) -> list[Source]:
    paths = [only] if only else listing.annotations_ending(".json")
    paths = [path for path in paths if _is_an_export(listing.start_of(path))]
    return [Source("Label Studio", listing, partial(_read, listing, paths))] if paths else []


def _is_an_export(start: bytes) -> bool:
    return start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[") and MARK.search(start) is not None


def _read(listing: Listing, paths: list[str], findings: Findings) -> Iterator[Record]:
    by_upload_name = {_as_uploaded(name_of(image)): name_of(image) for image in listing.images}
    entries = []
    for path in paths:
        file = listing.file(path)
        for task in decode_json(file.read_bytes(), list[dict[str, Any]], file, "a Label Studio export"):
            where = f"{file}: task {task.get('id')}"
            name = _image_name(task, where)
            if not listing.images_named(name):
                name = by_upload_name.get(UPLOAD_PREFIX.sub("", name_of(name)), name)
            try:
                regions = _regions(task)
            except msgspec.ValidationError as error:
                raise UserError(f"{where} is not as Label Studio exports it: {error}.") from None
            if regions is None:
                findings.add(Cause.NO_ANNOTATION, f"{path}: {name}")
            else:
                objects = [_object(region, where) for region in regions]
                entries.append(Entry(Label(path, name, split_named_in(path)), objects, None))
    yield from records_of(listing, entries, findings)


def _as_uploaded(name: str) -> str:
    """An upload's name loses its spaces and punctuation."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


def _image_name(task: dict[str, Any], where: str) -> str:
    data = task["data"] if isinstance(task.get("data"), dict) else task
    addresses = [value for value in data.values() if isinstance(value, str)]
    paths = [unquote(address.rpartition("?d=")[2].partition("?")[0]) for address in addresses]
    names = [path for path in paths if suffix_of(path) in images.SUFFIXES + images.UNREAD_SUFFIXES]
    if not names:
        raise UserError(f"{where} names no image file.")
    return as_posix(max(names, key=len))


def _regions(task: dict[str, Any]) -> list[Region] | None:
    """Of the annotation that is marked as ground truth, or else the newest. None if the task has none."""
    if "data" not in task:  # JSON-MIN
        lists = [value for value in task.values() if isinstance(value, list)]
        items = [item for items in lists for item in items if isinstance(item, dict)]
        return msgspec.convert(items, list[Region], strict=False) if items or task.get("annotation_id") else None
    annotations = msgspec.convert(task.get("annotations") or [], list[Annotation], strict=False)
    annotations = [annotation for annotation in annotations if not annotation.was_cancelled]
    if not annotations:
        return None
    chosen = max(annotations, key=lambda annotation: (annotation.ground_truth, annotation.updated_at or ""))
    by_region: dict[object, dict[str, Any]] = {}
    for index, result in enumerate(chosen.result):
        if result.value.keys() & {"x", "points", "rle"}:  # a shape and its label may be two results with one id
            size = {"original_width": result.original_width, "original_height": result.original_height}
            by_region.setdefault(result.id or index, size).update(result.value)
    return msgspec.convert(list(by_region.values()), list[Region], strict=False)


def _object(region: Region, where: str) -> Object | None:
    names = region.rectanglelabels or region.polygonlabels or region.labels
    box = _box(region, where)
    if box is None:
        return None
    if not names:
        raise UserError(f"{where} has a box without a label. Give it one, or remove it.")
    if not math.isfinite(sum(box)):
        raise UserError(f"{where} has a box that is not four finite numbers.")
    return Object(names[0], box)


def _box(region: Region, where: str) -> Box | None:
    if region.points:
        return bounds([(x / 100, y / 100) for x, y in region.points])
    if region.x is None or region.width is None or region.height is None:
        return None
    aspect = 1.0
    if region.rotation:
        if not (region.original_width and region.original_height and math.isfinite(region.rotation)):
            raise UserError(f"{where} has a rotated box, and lacks the image's size or a finite angle.")
        aspect = region.original_width / region.original_height
    # As complex numbers, in units that are equal on both axes.
    origin = complex(region.x * aspect, region.y)
    turn = cmath.rect(1, math.radians(region.rotation or 0))
    corners = [origin + turn * complex(x * aspect, y) for x in (0, region.width) for y in (0, region.height)]
    return bounds([(corner.real / aspect / 100, corner.imag / 100) for corner in corners])
