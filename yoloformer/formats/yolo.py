"""YOLO text labels: Ultralytics' and darknet's layouts, and Roboflow's and CVAT's exports."""

import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Any

import yaml

from yoloformer.formats.findings import Cause, Findings
from yoloformer.formats.listing import Listing, as_posix, closeness, comparable, folder_of, is_within, stem_of
from yoloformer.formats.record import SPLIT_WORDS, Object, Record, Source, Split, finite_number, split_named_in
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location

NAME_FILES = (".names", "classes.txt", "_darknet.labels")
MAX_SHARE = 1.5  # anything further outside the image is a pixel value


def find(listing: Listing, only: str | None = None) -> list[Source]:
    """One source per folder that names its classes in a data.yaml, or else one for all class lists."""
    yaml_files = [only] if only else listing.annotations_ending(".yaml", ".yml")
    settings: dict[str, tuple[str, dict[str, Any]]] = {}
    for path in sorted(yaml_files, key=lambda path: stem_of(path) == "data"):  # data.yaml wins in its folder
        if (only or b"names" in listing.file(path).read_bytes().replace(b"\0", b"")) and (
            "names" in (document := read_settings(listing.file(path)))
        ):
            settings["" if only else folder_of(path)] = path, document
    if len(settings) == 1:  # its images need not lie below it
        settings = {"": next(iter(settings.values()))}
    sources = []
    for folder, (path, document) in sorted(settings.items()):
        names = names_in_yaml(document["names"], listing.file(path))
        read = partial(_read, listing, folder, names, partial(_splits_from_yaml, listing, folder, path, document))
        sources.append(Source("YOLO", listing, read, folder, classes=list(names.values())))
        sources[-1].has_test_split = bool(document.get("test"))
    if sources or not (name_files := listing.annotations_ending(*NAME_FILES)):
        return sources
    names = _names_in_lists(listing, name_files)
    read = partial(_read, listing, "", names, partial(_splits_from_layout, listing))
    return [Source("YOLO", listing, read, classes=list(names.values()))]


def read_settings(file: Location) -> dict[str, Any]:
    try:
        document = yaml.load(file.read_bytes(), yaml.BaseLoader)  # all text, so that a class called `no` stays one
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    return document if isinstance(document, dict) else {}


def names_in_yaml(names: object, file: Location) -> dict[int, str]:
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(i.isdecimal() and n and isinstance(n, str) for i, n in names.items()):
        raise UserError(f"{file}: `names` must be a list of classes, or map each index to a class.")
    return dict(sorted((int(index), name) for index, name in names.items()))


def names_in_list(file: Location) -> dict[int, str]:
    return {index: line.strip() for index, line in enumerate(file.read_text().splitlines()) if line.strip()}


def _names_in_lists(listing: Listing, files: list[str]) -> dict[int, str]:
    names = names_in_list(listing.file(files[0]))
    for other in files[1:]:
        if names_in_list(listing.file(other)) != names:
            raise UserError(
                f"{listing.root / files[0]} and {listing.root / other} name different classes. "
                "Give their folders as separate sources."
            )
    return names


def _splits_from_yaml(listing: Listing, folder: str, path: str, document: dict[str, Any]) -> list[tuple[str, Split]]:
    images = [image for image in listing.images if is_within(image, folder)]
    wanted: list[tuple[str, Split]] = []
    for key, value in document.items():
        if key.lower() not in SPLIT_WORDS or value in ("", "null", "~"):
            continue
        split = SPLIT_WORDS[key.lower()]
        for entry in value if isinstance(value, list) else [value]:
            found = _images_at(listing, images, folder_of(path), str(document.get("path", "")), str(entry))
            if not found and split == "train":  # exports name val and test folders that they do not hold
                raise UserError(f"{listing.root / path}: there are no images at `{key}: {entry}`. Mend that line.")
            wanted += [(image, split) for image in found]
    return sorted(set(wanted)) or _splits_by_folder(images)


def _images_at(listing: Listing, images: list[str], home: str, base: str, entry: str) -> list[str]:
    """An entry was often written on another machine, so its leading folders are dropped until it is found."""
    parts = as_posix(entry).split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    places = [posixpath.normpath(posixpath.join(home, as_posix(base), tails[0]))]
    for tail in tails:
        if split_named_in(tail) == split_named_in(entry):  # `images` alone would take in every split
            places += [posixpath.normpath(posixpath.join(start, tail)) for start in (home, "")]
    for place in places:
        if place in listing.annotations:
            return _images_listed(listing, place)
        for spelling in (place, f"/{place}/".replace("/valid/", "/val/"), f"/{place}/".replace("/val/", "/valid/")):
            folder = "" if spelling == "." else comparable(spelling.strip("/"))
            if found := [image for image in images if is_within(comparable(image), folder)]:
                return found
    return []


def _images_listed(listing: Listing, list_path: str) -> list[str]:
    """A line that matches no image comes back as it is, to be counted as missing."""
    lines = map(as_posix, filter(str.strip, listing.file(list_path).read_text().splitlines()))
    return [max(listing.images_named(line), key=partial(closeness, line), default=line) for line in lines]


def _splits_from_layout(listing: Listing) -> list[tuple[str, Split]]:
    lists = [path for path in listing.annotations_ending(".txt") if _is_split_list(listing, path)]
    listed = {(image, SPLIT_WORDS[stem_of(path).lower()]) for path in lists for image in _images_listed(listing, path)}
    return sorted(listed) or _splits_by_folder(listing.images)


def _is_split_list(listing: Listing, path: str) -> bool:
    return stem_of(path).lower() in SPLIT_WORDS and not listing.images_named(path)


def _splits_by_folder(images: list[str]) -> list[tuple[str, Split]]:
    return [(image, split_named_in(folder_of(image)) or "train") for image in images]


def _read(
    listing: Listing, folder: str, names: dict[int, str], splits: partial[list[tuple[str, Split]]], findings: Findings
) -> Iterator[Record]:
    wanted = splits()
    present = {image for image in listing.images if is_within(image, folder)}
    labels = _label_files(listing, folder, findings)
    if not any(image in labels for image, _ in wanted):
        raise UserError(f"No image in {listing.root / folder} has a label file. `a.jpg` needs an `a.txt`.")
    for image in sorted(present - {image for image, _ in wanted}):
        findings.add(Cause.UNLISTED, image)
    contents = listing.read_all([labels[image] for image, _ in wanted if image in labels])
    for image, split in wanted:
        if image in labels:
            objects = _objects(next(contents), labels[image], listing.root, names, findings)
            yield Record(image, split, objects, relative=True)
        elif image in present:
            findings.add(Cause.NO_LABEL_FILE, image)
            yield Record(image, split, [], relative=True)
        else:
            findings.add(Cause.MISSING_IMAGE, image)


def _label_files(listing: Listing, folder: str, findings: Findings) -> dict[str, str]:
    """Each image's label file: the nearest one of its stem, outside other splits."""
    labels: dict[str, str] = {}
    for path in listing.annotations_ending(".txt"):
        if not is_within(path, folder):
            continue
        split = split_named_in(folder_of(path))
        images = [
            i for i in listing.images_named(path) if split is None or split_named_in(folder_of(i)) in (None, split)
        ]
        nearest = max((closeness(path, image) for image in images), default=None)
        for image in (image for image in images if closeness(path, image) == nearest):
            labels[image] = max(labels.get(image, path), path, key=partial(closeness, image))
        is_other_text = path.lower().endswith(NAME_FILES) or "readme" in path.lower() or _is_split_list(listing, path)
        if not images and not is_other_text:
            findings.add(Cause.UNCLAIMED_LABELS, path)
    return labels


def _objects(data: bytes, path: str, root: Location, names: dict[int, str], findings: Findings) -> list[Object]:
    objects = []
    file = root / path
    for number, line in enumerate(data.decode("utf-8-sig", errors="replace").splitlines(), 1):
        if not (cells := line.split()):
            continue
        where = f"{file}, line {number}"
        index, *values = (finite_number(cell, where) for cell in cells)
        if not index.is_integer() or int(index) not in names:
            raise UserError(f"{where}: class {cells[0]} is not among the {len(names)} names, which count from 0.")
        if len(values) == 5:
            findings.add(Cause.CONFIDENCE_COLUMN, path)
            values.pop()
        if len(values) < 4 or len(values) % 2:
            raise UserError(f"{where}: expected a class and a box's four numbers, or a class and a polygon's points.")
        if max(map(abs, values)) > MAX_SHARE:
            raise UserError(f"{where}: {max(values, key=abs):g} looks like pixels. Divide by the image's size.")
        if len(values) == 4:
            x, y, width, height = values
            box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        else:
            box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        objects.append(Object(names[int(index)], box))
    return objects
