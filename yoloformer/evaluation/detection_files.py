"""Matching saved detections to the images and the classes of a split."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from yoloformer.dataset.classes import match_classes
from yoloformer.dataset.manifest import Manifest
from yoloformer.dataset.schema import Row
from yoloformer.evaluation.coco_results import category_names
from yoloformer.evaluation.ground_truth import GroundTruth
from yoloformer.evaluation.saved_detections import Saved, SavedImage, read_saved
from yoloformer.formats.class_lists import read_categories
from yoloformer.formats.coco import id_key
from yoloformer.formats.listing import as_posix, comparable, stem_of
from yoloformer.inference.detections import Detections
from yoloformer.support.errors import UserError, first_few
from yoloformer.support.storage import Location

Categories = Mapping[str, str]
"""The name of each category id."""

HOW_TO_MAP = (
    "Say what they mean with --categories, as ID=NAME,ID=NAME or as the COCO JSON, data.yaml or classes.txt that the "
    "detector was trained on. Add --first-category 1 if it counts such a list, or the dataset's classes, from 1."
)


def read_detections(
    file: Location,
    rows: Sequence[Row],
    manifest: Manifest,
    split: str,
    categories: Categories | None = None,
    first_category: int | None = None,
) -> tuple[list[Detections], list[str]]:
    """The detections of each row, and a note on whatever in the file did not match the split."""
    saved = read_saved(file)
    by_row = _images_by_row(saved.images, rows)
    if saved.images and not by_row:
        example = saved.images[0].file_name or saved.images[0].id
        raise UserError(
            f"No image of {file} is in the {split} split: it has {example}, and the split has {rows[0].path}. "
            "Choose the right one with --split."
        )
    notes = []
    if outside := len(saved.images) - len(by_row):
        notes.append(f"{outside} images of {file.name} are not in the {split} split, and were left out.")
    if absent := len(rows) - len(by_row):
        notes.append(f"{absent} images of the {split} split are not in {file.name}, and count as having no detections.")

    labels = sorted({item.label for image in by_row.values() for item in image.detections})
    as_saved = [_detections(by_row.get(index), row, labels, saved.relative) for index, row in enumerate(rows)]
    results = list(as_saved)
    names: set[str] = set()
    for source in manifest.sources:
        own = [index for index, row in enumerate(rows) if row.source == source.name]
        used = {labels[label] for index in own for label in np.unique(as_saved[index].labels)}
        if saved.has_names:
            meanings: Categories = {label: label for label in labels}
        else:
            meanings = categories or _assumed_categories(saved, manifest, source.name, split, first_category)
            _require_known(used, meanings, file)
            if categories is None and first_category is None:
                scored = [(GroundTruth.of(rows[index]), as_saved[index]) for index in own]
                _require_fitting(scored, meanings, manifest.classes, file)
        names |= {meanings[label] for label in used}
        new_labels = match_classes([meanings.get(label, "") for label in labels], manifest.classes)
        for index in own:
            results[index] = as_saved[index].relabelled(manifest.classes, new_labels)

    unknown = [name for name in sorted(names) if match_classes([name], manifest.classes) == [-1]]
    if names and len(unknown) == len(names):
        raise UserError(f"No class of {file} ({first_few(unknown, 5)}) is a class of the dataset.")
    if unknown:
        notes.append(f"Detections of classes that the dataset lacks were left out: {', '.join(unknown)}.")
    return results, notes


def _images_by_row(images: list[SavedImage], rows: Sequence[Row]) -> dict[int, SavedImage]:
    """By file name where there is one. Otherwise ids are the source's own or file stems, whichever fits more."""
    by_stem = _index(rows, lambda row: comparable(row.name))
    by_id = _index(rows, lambda row: id_key(json.loads(row.image_id)) if row.image_id else comparable(row.name))
    by_number = _index(rows, lambda row: str(int(row.name)) if row.name.isdecimal() else None)  # 0007.jpg may be 7

    def as_stem(image: SavedImage) -> list[int]:
        name = comparable(stem_of(as_posix(image.file_name or image.id or "")))
        return by_stem.get(name) or ([] if image.file_name else by_number.get(name, []))

    def as_id(image: SavedImage) -> list[int]:
        return as_stem(image) if image.file_name else by_id.get(image.id or "", [])

    rows_of = max(as_id, as_stem, key=lambda reading: sum(bool(reading(image)) for image in images))
    by_row: dict[int, SavedImage] = {}
    for image in images:
        name = image.file_name or image.id
        indexes = _closest(rows_of(image), rows, image.file_name)
        if len(indexes) > 1:
            raise UserError(
                f"{image.where}: the image {name} is ambiguous: it fits {rows[indexes[0]].key} and "
                f"{rows[indexes[1]].key}. Score with --model instead."
            )
        for index in indexes:
            if index in by_row:
                raise UserError(f"{image.where}: {name} and an earlier entry both fit {rows[index].key}. Keep one.")
            by_row[index] = image
    return by_row


def _index(rows: Sequence[Row], key: Callable[[Row], str | None]) -> dict[str | None, list[int]]:
    indexes = defaultdict(list)
    for index, row in enumerate(rows):
        indexes[key(row)].append(index)
    return indexes


def _closest(indexes: list[int], rows: Sequence[Row], file_name: str | None) -> list[int]:
    """Of namesakes, those whose folders are also the file name's."""
    if len(indexes) < 2 or not file_name:
        return indexes
    folders = set(as_posix(file_name).split("/")[:-1])
    shared = [len(folders.intersection(rows[index].key.split("/"))) for index in indexes]
    most = max(shared)
    return [index for index, count in zip(indexes, shared, strict=True) if count == most]


def _detections(image: SavedImage | None, row: Row, labels: list[str], relative: bool) -> Detections:
    saved = image.detections if image else []
    boxes = np.array([item.box for item in saved]).reshape(-1, 4)
    scores = np.array([item.score for item in saved])
    if image and not (np.isfinite(boxes).all() and np.isfinite(scores).all() and (boxes[:, 2:] >= boxes[:, :2]).all()):
        raise UserError(f"{image.where}: a detection of {row.name} is not a box of x0, y0, x1, y1 with a finite score.")
    if relative:
        boxes = boxes * ([row.original_width, row.original_height] * 2)
    own = np.array([bisect_left(labels, item.label) for item in saved], np.int64)
    return Detections(boxes, scores, own, labels, row.original_width, row.original_height)


def _assumed_categories(saved: Saved, manifest: Manifest, source: str, split: str, first: int | None) -> Categories:
    if saved.class_list:
        return read_categories(saved.class_list, first or 0)
    table = category_names(manifest, split).get(source)
    if table and first is None and not saved.relative:  # YOLO's ids are always indexes
        return {id_key(json.loads(category)): name for category, name in table.items()}
    return {str(index): name for index, name in enumerate(manifest.classes, first or 0)}


def _require_known(used: set[str], meanings: Categories, file: Location) -> None:
    if unknown := sorted(used - meanings.keys()):
        known = first_few((f"{category}={name}" for category, name in meanings.items()), 5)
        raise UserError(f"{file} has category ids ({first_few(unknown, 5)}) that are not among {known}. {HOW_TO_MAP}")


def _require_fitting(
    scored: list[tuple[GroundTruth, Detections]], meanings: Categories, classes: list[str], file: Location
) -> None:
    from yoloformer.evaluation.categories import other_meanings  # SciPy's solver is slow to import

    if other := other_meanings(scored, meanings, classes):
        seen = first_few((f"{category}={name}" for category, name in other.items()), 5)
        raise UserError(
            f"The category ids of {file} are not numbered as the dataset's classes are: by the boxes that they lie on, "
            f"{seen}. {HOW_TO_MAP}"
        )
