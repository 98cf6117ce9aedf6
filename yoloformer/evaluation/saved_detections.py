"""The files in which we and other tools save detections, each read as one list of images."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from yoloformer.dataset.schema import Box
from yoloformer.formats.coco import Id, decode_json, id_key
from yoloformer.formats.listing import Listing
from yoloformer.formats.record import finite_number
from yoloformer.formats.yolo import MAX_SHARE, NAME_FILES
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location


class SavedDetection(Struct):
    label: str
    """A class's name, or a category id."""
    score: float
    box: Box


class SavedImage(NamedTuple):
    where: str
    """For a message."""
    detections: list[SavedDetection]
    file_name: str | None = None
    id: str | None = None


class Saved(NamedTuple):
    images: list[SavedImage]
    has_names: bool
    """Whether labels are names of classes, and not ids."""
    relative: bool = False
    """Whether boxes are in shares of their image."""
    class_list: Location | None = None
    """A file beside the detections that names their ids."""


class Line(Struct):
    image: str
    detections: list[SavedDetection]


class CocoResult(Struct):
    image_id: Id
    category_id: Id
    bbox: Box
    score: float
    category_name: str | None = None
    file_name: str | None = None


def read_saved(place: Location) -> Saved:
    if not place.exists():
        raise UserError(
            f"--detections {place} does not exist. Give a detections.jsonl, COCO results, or a folder of YOLO text."
        )
    if not place.is_file():
        ours = place / "detections.jsonl"
        return read_saved(ours) if ours.is_file() else _yolo_folder(place)
    data = place.read_bytes()
    if data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        return _coco_results(data, place)
    return Saved(list(_lines(data, place)), has_names=True)


def _lines(data: bytes, file: Location) -> Iterator[SavedImage]:
    for number, text in enumerate(data.splitlines(), 1):
        if text.strip():
            where = f"{file}, line {number}"
            line = decode_json(text, Line, where, "a line of detections.jsonl")
            yield SavedImage(where, line.detections, line.image)


def _coco_results(data: bytes, file: Location) -> Saved:
    results = decode_json(data, list[CocoResult], file, "a COCO results file")
    has_names = all(result.category_name for result in results)
    by_image = defaultdict(list)
    for result in results:
        x, y, width, height = result.bbox
        label = str(result.category_name) if has_names else id_key(result.category_id)
        detection = SavedDetection(label, result.score, (x, y, x + width, y + height))
        by_image[result.file_name, id_key(result.image_id)].append(detection)
    images = [SavedImage(str(file), detections, *image) for image, detections in by_image.items()]
    return Saved(images, has_names)


def _yolo_folder(folder: Location) -> Saved:
    listing = Listing(folder)
    class_lists = listing.annotations_ending(*NAME_FILES, "data.yaml")
    paths = [path for path in listing.annotations_ending(".txt") if path not in class_lists]
    if not paths:
        raise UserError(f"--detections {folder} holds neither a detections.jsonl nor YOLO text files.")
    images = []
    for path, data in zip(paths, listing.read_all(paths), strict=True):
        lines = enumerate(data.decode("utf-8-sig", errors="replace").splitlines(), 1)
        detections = [_yolo_line(line, f"{folder / path}, line {number}") for number, line in lines if line.strip()]
        images.append(SavedImage(str(folder / path), detections, path))
    return Saved(images, has_names=False, relative=True, class_list=folder / class_lists[0] if class_lists else None)


def _yolo_line(line: str, where: str) -> SavedDetection:
    """A seventh number is a track's id."""
    numbers = [finite_number(cell, where) for cell in line.split()]
    is_tracked = len(numbers) == 7 and numbers[6].is_integer()
    if not (len(numbers) == 6 or is_tracked) or max(map(abs, numbers[1:6])) > MAX_SHARE:
        raise UserError(
            f"{where}: expected a class, a box's centre and size in shares of the image, and a confidence. "
            "Ultralytics writes that with save_txt=True and save_conf=True."
        )
    category, x, y, width, height, score = numbers[:6]
    return SavedDetection(id_key(category), score, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
