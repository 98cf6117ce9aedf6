"""LabelMe's JSON, one file for each image, as LabelMe and X-AnyLabeling save it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from yoloformer.formats.coco import decode_json
from yoloformer.formats.entries import Entry, bounds, records_of
from yoloformer.formats.findings import Cause, Finding, Findings
from yoloformer.formats.listing import Listing, as_posix
from yoloformer.formats.pairing import label_of_own_file
from yoloformer.formats.record import Box, Object, Record, Source
from yoloformer.support.errors import UserError

MARK = re.compile(rb'"shapes"\s*:\s*\[')
WITHOUT_AREA = ("point", "points", "line", "linestrip")


class Shape(Struct):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = False


class Document(Struct, rename="camel"):
    shapes: list[Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def find(listing: Listing) -> list[Source]:
    paths = listing.annotations_ending(".json")
    if not any(MARK.search(listing.start_of(path)) for path in paths):
        return []
    return [Source("LabelMe", listing, partial(_read, listing, paths))]


def _read(listing: Listing, paths: list[str], findings: Findings) -> Iterator[Record]:
    entries = []
    for path, data in zip(paths, listing.read_all(paths), strict=True):
        if MARK.search(data) or listing.images_named(path):
            where = str(listing.root / path)
            document = decode_json(data, Document, where, "a LabelMe file")
            label = label_of_own_file(listing, path, as_posix(document.image_path or ""))
            size = document.image_width or 0, document.image_height or 0
            entries.append(Entry(label, _objects(document.shapes, where), size))
    unlabelled = set(listing.images)
    for record in records_of(listing, entries, findings):
        unlabelled.discard(record.path)
        yield record
    unusable = set(findings.get(Cause.NO_USABLE_BOX.key, Finding()).files)
    for image in sorted(unlabelled):
        findings.add(Cause.NO_ANNOTATION, image, image not in unusable)


def _objects(shapes: list[Shape], where: str) -> list[Object | None]:
    """Polygons with one label and group are the parts of one object."""
    parts = defaultdict(list)
    for index, shape in enumerate(shapes):
        is_part = shape.group_id is not None and shape.shape_type in (None, "polygon")
        if shape.label != "_background_":
            parts[(shape.label, shape.group_id) if is_part else index].append(shape)
    objects: list[Object | None] = []
    for first, *others in parts.values():
        points = [point for shape in (first, *others) for point in shape.points]
        if first.shape_type in WITHOUT_AREA or first.label == "__ignore__" or len(points) < 2:
            objects.append(None)
        else:
            objects.append(Object(first.label, _box(first.shape_type, points, where), bool(first.difficult)))
    return objects


def _box(shape_type: str | None, points: list[tuple[float, float]], where: str) -> Box:
    if not all(math.isfinite(x + y) for x, y in points):
        raise UserError(f"{where} has a point that is not a finite number.")
    if shape_type != "circle":
        return bounds(points)
    x, y = points[0]
    radius = math.dist(points[0], points[1])
    return x - radius, y - radius, x + radius, y + radius
