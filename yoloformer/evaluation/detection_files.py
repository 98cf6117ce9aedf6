"""Reading detections that were saved earlier: `detections.jsonl`, or COCO's results JSON."""

import codecs
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from yoloformer.dataset.classes import match_classes
from yoloformer.dataset.manifest import Manifest
from yoloformer.dataset.schema import Box, Row
from yoloformer.evaluation.coco_results import category_names
from yoloformer.formats.coco import Id, decode_json, id_key
from yoloformer.formats.listing import as_posix, comparable, stem_of
from yoloformer.inference.detections import Detections
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location


class SavedDetection(Struct):
    label: str
    score: float
    box: Box


class Line(Struct):
    image: str
    detections: list[SavedDetection]


class CocoResult(Struct):
    image_id: Id
    category_id: Id
    bbox: Box
    score: float


def read_detections(
    file: Location, rows: Sequence[Row], manifest: Manifest, split: str
) -> tuple[list[Detections], list[str]]:
    """The detections of each row, and a note on whatever in the file did not match the split."""
    if not file.is_file():
        raise UserError(f"--detections {file} is not a file. Give a detections.jsonl or a COCO results JSON.")
    data = file.read_bytes()
    is_coco = data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    if is_coco:
        entries = list(_coco_entries(data, file, rows, manifest, split))
    else:
        entries = list(_jsonl_entries(data, file, rows))
    by_row = {index: saved for index, saved in entries if index is not None}
    if entries and not by_row:
        raise UserError(f"No image of {file} is in the {split} split. Choose the right one with --split.")
    names = sorted({item.label for saved in by_row.values() for item in saved})
    labels = match_classes(names, manifest.classes)
    if names and max(labels) < 0:
        raise UserError(f"No class of {file} ({', '.join(names[:5])}) is a class of the dataset.")
    notes = []
    if outside := len(entries) - len(by_row):
        notes.append(f"{outside} images of {file.name} are not in the {split} split, and were left out.")
    if absent := len(rows) - len(by_row):
        notes.append(f"{absent} images of the {split} split are not in {file.name}, and count as having no detections.")
    if unknown := [name for name, label in zip(names, labels, strict=True) if label < 0]:
        notes.append(f"Detections of classes that the dataset lacks were left out: {', '.join(unknown)}.")
    position = {name: index for index, name in enumerate(names)}
    results = []
    for index, row in enumerate(rows):
        saved = by_row.get(index, [])
        boxes = np.array([item.box for item in saved]).reshape(-1, 4)
        scores = np.array([item.score for item in saved])
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all() and (boxes[:, 2:] >= boxes[:, :2]).all()):
            raise UserError(f"{file}: a detection of {row.name} is not a box of x0, y0, x1, y1 with a finite score.")
        own = np.array([position[item.label] for item in saved], np.int64)
        detections = Detections(boxes, scores, own, names, row.original_width, row.original_height)
        results.append(detections.relabelled(manifest.classes, labels))
    return results, notes


Entry = tuple[int | None, list[SavedDetection]]
"""The index of an image's row, if it has one, and its detections."""


def _jsonl_entries(data: bytes, file: Location, rows: Sequence[Row]) -> Iterator[Entry]:
    by_stem = _indexes([comparable(row.name) for row in rows])
    seen = set()
    for number, text in enumerate(data.splitlines(), 1):
        if not text.strip():
            continue
        line = decode_json(text, Line, f"{file}, line {number}", "a line of detections.jsonl")
        stem = stem_of(as_posix(line.image))
        index = _only(by_stem.get(comparable(stem), []), rows, f"{file}, line {number}: the name {stem}")
        if index is not None and index in seen:
            raise UserError(f"{file}, line {number}: an earlier line also has an image named {stem}. Keep one.")
        seen.add(index)
        yield index, line.detections


def _coco_entries(data: bytes, file: Location, rows: Sequence[Row], manifest: Manifest, split: str) -> Iterator[Entry]:
    names = {s.name: {id_key(index): name for index, name in enumerate(manifest.classes)} for s in manifest.sources}
    for source, table in category_names(manifest, split).items():
        names[source] = {id_key(json.loads(identity)): name for identity, name in table.items()}
    by_id = _indexes([id_key(json.loads(row.image_id) if row.image_id else row.name) for row in rows])
    by_image = defaultdict(list)
    for result in decode_json(data, list[CocoResult], file, "a COCO results file"):
        by_image[id_key(result.image_id)].append(result)
    for image, results in by_image.items():
        index = _only(by_id.get(image, []), rows, f"{file}: the image_id {image}")
        if index is None:
            yield None, []
            continue
        saved = []
        for result in results:
            (x, y, width, height) = result.bbox
            category = id_key(result.category_id)
            name = names[rows[index].source].get(category, f"category_id {category}")
            saved.append(SavedDetection(name, result.score, (x, y, x + width, y + height)))
        yield index, saved


def _indexes(keys: Sequence[str | None]) -> dict[str | None, list[int]]:
    indexes = defaultdict(list)
    for index, key in enumerate(keys):
        indexes[key].append(index)
    return indexes


def _only(indexes: list[int], rows: Sequence[Row], subject: str) -> int | None:
    if len(indexes) > 1:
        first = rows[indexes[0]].key
        second = rows[indexes[1]].key
        raise UserError(f"{subject} is ambiguous: it fits {first} and {second}. Score with --model instead.")
    return indexes[0] if indexes else None
