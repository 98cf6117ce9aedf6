"""COCO JSON: the official layout, and Roboflow's and CVAT's exports."""

import codecs
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct

from yoloformer.formats.findings import Cause, Findings
from yoloformer.formats.listing import Listing, as_posix, closeness, comparable, folder_of, stem_of
from yoloformer.formats.record import Object, Record, Source, Split, split_named_in
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location

Id = int | float | str
OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
SNIFFED_BYTES = 65536

T = TypeVar("T")


class Image(Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class Annotation(Struct, gc=False):
    """Segmentations are skipped unparsed: they are most of a large file."""

    image_id: Id
    category_id: Id
    bbox: list[float] | None = None
    id: Id | None = None
    area: float | None = None
    iscrowd: bool | float | None = False


class Category(Struct):
    id: Id
    name: str | int
    supercategory: str | None = None


class Document(Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] | None = None


def decode_json(data: bytes, kind: type[T], where: object, expected: str) -> T:
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    try:
        return msgspec.json.decode(memoryview(data)[start:], type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{where} is not {expected} in UTF-8: {error}.") from None


def id_key(value: Id) -> str:
    """Ids are opaque, but tools write the same one as 7, 7.0 and "7"."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def find(listing: Listing, only: str | None = None) -> list[Source]:
    if only:
        files = [only]
    else:
        files = [path for path in listing.annotations_ending(".json") if not stem_of(path).startswith(OTHER_TASKS)]
        files = [path for path in files if _looks_like_coco(listing.file(path))]
    if not files:
        return []
    source = Source("COCO", listing, lambda findings: _read(source, files, findings))
    source.has_test_split = any(split_named_in(path) == "test" for path in files)
    return [source]


def _looks_like_coco(file: Location) -> bool:
    """By the keys at its two ends, since a folder may also hold results, settings or another tool's labels."""
    with file.filesystem.open_input_file(file.path) as stream:
        ends = stream.read(SNIFFED_BYTES) + stream.read_at(SNIFFED_BYTES, max(0, stream.size() - SNIFFED_BYTES))
    if not ends.strip() and re.search("instances|annotations|coco", file.name):
        raise UserError(f"{file} is empty. Export it again, or remove it.")
    keys = set(re.findall(rb'"(images|annotations|categories)"\s*:\s*\[', ends.replace(b"\0", b"")))
    return len(keys) > 1 or (bool(keys) and (b"file_name" in ends or b"category_id" in ends))


def _read(source: Source, files: list[str], findings: Findings) -> Iterator[Record]:
    # A file for the whole set often lies beside its splits; theirs are the images that they name.
    taken: set[str] = set()
    for path in sorted(files, key=lambda path: split_named_in(path) is None):
        named_split = split_named_in(path)
        for record in _read_file(source, path, named_split or "train", findings):
            if named_split or record.path not in taken:
                taken.add(record.path)
                yield record


def _read_file(source: Source, path: str, split: Split, findings: Findings) -> Iterator[Record]:
    file = source.listing.file(path)
    document = decode_json(file.read_bytes(), Document, file, "a COCO annotation file")
    if document.annotations is None:
        findings.add(Cause.NO_ANNOTATION, path, len(document.images))
        return
    names = _category_names(document)
    source.classes += [name for name in names.values() if name not in source.classes]
    source.category_ids.setdefault(split, {}).update(
        {_as_json(c.id): names[id_key(c.id)] for c in document.categories if id_key(c.id) in names}
    )
    by_image = defaultdict(list)
    for annotation in document.annotations:
        if id_key(annotation.category_id) not in names:
            raise UserError(
                f"{file}: annotation {annotation.id} has category_id {annotation.category_id!r}, "
                "which `categories` lacks. Add the category, or remove the annotation."
            )
        by_image[id_key(annotation.image_id)].append(annotation)
    for image_id, times in Counter(id_key(image.id) for image in document.images).items():
        if times > 1:
            raise UserError(f"{file}: {times} images share the id {image_id}, so their boxes cannot be told apart.")
    # In the order in which pycocotools breaks ties between scores.
    entries = sorted(document.images, key=lambda image: (isinstance(image.id, str), image.id))
    for image, found in zip(entries, _locate(source.listing, path, entries), strict=True):
        annotations = by_image.pop(id_key(image.id), [])
        if found is None:
            findings.add(Cause.MISSING_IMAGE, f"{path}: {image.file_name}")
            continue
        objects = [_object(a, names[id_key(a.category_id)], file) for a in annotations if a.bbox]
        findings.add(Cause.NO_BOX, found, len(annotations) - len(objects))
        yield Record(found, split, objects, (image.width or 0, image.height or 0), id=_as_json(image.id))
    findings.add(Cause.UNKNOWN_IMAGE_ID, path, sum(map(len, by_image.values())))


def _category_names(document: Document) -> dict[str, str]:
    used = {id_key(annotation.category_id) for annotation in document.annotations or []}
    parents = {c.supercategory for c in document.categories if c.supercategory != c.name or id_key(c.id) in used}
    return {
        id_key(category.id): str(category.name)
        for category in document.categories
        # Roboflow lists the project itself as a category that is the parent of all others.
        if id_key(category.id) in used or category.name not in parents or category.supercategory == category.name
    }


def _object(annotation: Annotation, name: str, file: Location) -> Object:
    box = annotation.bbox or []
    if len(box) != 4 or not math.isfinite(sum(box)):
        raise UserError(f"{file}: annotation {annotation.id} has the bbox {box[:8]}, not x, y, width and height.")
    x, y, width, height = box
    identity = None if annotation.id is None else _as_json(annotation.id)
    return Object(name, (x, y, x + width, y + height), False, bool(annotation.iscrowd), annotation.area, identity)


def _as_json(value: Id) -> str:
    return msgspec.json.encode(value).decode()


def _locate(listing: Listing, json_path: str, entries: list[Image]) -> list[str | None]:
    """The file of each entry. All are looked for in one folder, so that a missing one never takes a namesake."""
    options = [_folders_holding(listing, as_posix(entry.file_name)) for entry in entries]
    votes = Counter(folder for option in options for folder in option)
    best = max(votes, key=partial(_suitability, json_path, votes), default=None)
    return [option.get(best) if best is not None else None for option in options]


def _suitability(json_path: str, votes: Counter[str], folder: str) -> tuple[object, ...]:
    split = split_named_in(json_path)
    folder_split = split_named_in(folder)
    of_another_split = folder_split is not None and split is not None and folder_split != split
    return (
        folder == folder_of(json_path),
        not of_another_split,
        votes[folder],
        folder_split == split,
        closeness(json_path, f"{folder}/"),
    )


def _folders_holding(listing: Listing, file_name: str) -> dict[str, str]:
    """The images that `file_name` could mean, by the folder that it would then be relative to."""
    found: dict[str, str] = {}
    wanted = comparable(file_name).split("/")
    # An exact match comes last, and so wins over one that differs in case or extension.
    for image in sorted(listing.images_named(file_name), key=lambda image: f"/{image}".endswith(f"/{file_name}")):
        parts = image.split("/")
        shared = 1
        while shared < min(len(parts), len(wanted)) and comparable(parts[-1 - shared]) == wanted[-1 - shared]:
            shared += 1
        found["/".join(parts[:-shared])] = image
    return found
