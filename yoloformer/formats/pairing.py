"""The one rule, for all formats, by which a label finds its image.

Of the images with the label's stem, outside other splits, it prefers in this order:

1. those with the very name that the format gives, extension and folders included;
2. those in the label's own folder and subset: `labels/night/a.txt` goes with `images/night/a.jpg`;
3. those in a folder with a usual name for images, and then those that are not in one for masks or visualizations.

A tie that remains is an error. A label whose image is missing never takes another subset's, or one from a folder that
only repeats its neighbours' images. Each step is a look-up, so a thousand clips with equal frame names cost no more
than one long clip.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from yoloformer.formats.listing import Listing, comparable, folder_of, is_within, name_of, stem_of, within
from yoloformer.formats.split_names import SPLIT_WORDS, Split
from yoloformer.support.errors import UserError

IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "frames"}
LABEL_FOLDERS = {"annotations", "annotation", "anns", "ann", "labels", "label", "xml", "xmls", "txt", "json"}
DERIVED_FOLDER = re.compile(r"visuali[sz]|segmentation|\b(masks?|viz|vis|overlays?|thumbnails?|previews?|depth)\b")

Subset = frozenset[str]
"""The names in a folder's path, less those that only say whether it holds images or labels."""


class Label(NamedTuple):
    file: str
    """The annotation file, relative to the source's root."""
    name: str
    """Of its image, as the format gives it: a stem, or a path with an extension."""
    split: Split | None = None
    subset: str = ""
    """What the annotation itself says of where it belongs, as `instances_night.json` does."""


class Labelled(NamedTuple):
    """Where a source has labels, whose images no label from elsewhere may take."""

    subsets: set[Subset]
    folders: set[str]
    """Those that hold annotation files, at any depth."""

    @classmethod
    def by(cls, labels: Iterable[Label]) -> "Labelled":
        distinct = {label._replace(file=f"{folder_of(label.file)}/", name="") for label in labels}
        folders = {folder for label in distinct for folder in _folders_above(label.file)}
        return cls(set(map(_own_subset, distinct)) - {frozenset()}, folders)


def pair(listing: Listing, labels: Sequence[Label], labelled: Labelled | None = None) -> list[str | None]:
    """Each label's image, or None if that is missing. `labelled` covers all labels, if these are only some."""
    finder = _Finder(listing, labelled or Labelled.by(label for label in labels if listing.images_named(label.name)))
    images = list(map(finder.image_of, labels))
    groups = defaultdict(list)
    for index, label in enumerate(labels):
        if images[index]:
            groups[folder_of(label.file), label.subset, folder_of(label.name)].append(index)
    for indexes in groups.values():
        shadows = _shadow_folders(listing, [images[index] or "" for index in indexes])
        for index in indexes:
            if folder_of(images[index] or "") in shadows:
                images[index] = None
    return images


def label_of_own_file(listing: Listing, path: str, file_name: str) -> Label:
    """For a file that labels one image. Its stem counts first, since the name inside it is often stale."""
    stem = stem_of(path)
    agrees = _stem(file_name) == comparable(stem)
    name = name_of(file_name) if agrees or not listing.images_named(path) else stem
    return Label(path, name, listing.splits.of_file(path))


def export_folder(listing: Listing, path: str) -> str:
    """The folder above an annotation file's folders of labels and splits. Each export has its own."""
    folder = folder_of(path)
    while folder and (comparable(name_of(folder)) in LABEL_FOLDERS or listing.splits.of_folder(folder)):
        folder = folder_of(folder)
    return folder


def one_label_each(listing: Listing, labels: Sequence[Label], images: Sequence[str | None]) -> dict[str, str]:
    """Each image's annotation file, for formats with a file for each. Of two, the one in its own subset counts."""
    claims = defaultdict(list)
    for label, image in zip(labels, images, strict=True):
        if image:
            claims[image].append(label.file)
    return {image: _only_label(listing, image, files) for image, files in claims.items()}


def _only_label(listing: Listing, image: str, files: list[str]) -> str:
    files = _preferring(files, lambda file: _stem(file) == _stem(image))
    files = _preferring(files, lambda file: _subset_of(file) == _subset_of(image))
    if len(files) > 1:
        first, second = (listing.root / file for file in files[:2])
        raise UserError(f"Both {first} and {second} label {image}. Keep one, or move the other out of the source.")
    return files[0]


class _Index:
    """A listing's images, by their stem and their subset or the name of their folder."""

    def __init__(self, listing: Listing) -> None:
        self.by_subset: dict[tuple[Subset, str], list[str]] = defaultdict(list)
        self.by_parent: dict[tuple[str, str], list[str]] = defaultdict(list)
        for image in listing.images:
            stem = _stem(image)
            self.by_subset[_subset_of(image), stem].append(image)
            self.by_parent[_parent(image), stem].append(image)
        self.parents = {parent for parent, _ in self.by_parent}


_INDEXES: WeakKeyDictionary[Listing, _Index] = WeakKeyDictionary()  # many sources may share one listing


class _Finder:
    def __init__(self, listing: Listing, labelled: Labelled) -> None:
        if listing not in _INDEXES:
            _INDEXES[listing] = _Index(listing)
        self.listing = listing
        self.index = _INDEXES[listing]
        self.labelled = labelled

    def image_of(self, label: Label) -> str | None:
        namesakes = self.listing.images_named(label.name)
        if not namesakes:
            return None
        stem = _stem(namesakes[0])
        own = _own_subset(label)
        images = self._allowed(label, own, self.index.by_subset.get((own | _subset_of(label.name), stem), []))
        if not any(_has_name(image, label.name) for image in images):
            parent = _parent(label.name)
            if parent and parent in self.index.parents:
                namesakes = self.index.by_parent.get((parent, stem), [])
            if not images or len(namesakes) > len(images):
                images = self._elsewhere(label, own, namesakes, images)
        images = _preferring(images, lambda image: _has_name(image, label.name))
        images = _preferring(images, lambda image: image.endswith(label.name))  # and in the same case
        images = _preferring(images, lambda image: folder_of(image) == folder_of(label.file))
        images = _preferring(images, lambda image: not IMAGE_FOLDERS.isdisjoint(comparable(image).split("/")))
        images = _preferring(images, lambda image: not _is_derived(image))
        if len(images) > 1:
            first, second = (self.listing.root / image for image in images[:2])
            raise UserError(
                f"{self.listing.root / label.file} could label {first} or {second}. "
                "Keep one, or move the other out of the source."
            )
        return images[0] if images else None

    def _elsewhere(self, label: Label, own: Subset, namesakes: list[str], at_home: list[str]) -> list[str]:
        """The namesakes in the nearest folder above the label that has any."""
        if at_home and stem_of(label.name) == name_of(label.name):  # no other could have a better name
            return at_home
        for folder in _folders_above(label.file):
            images = self._allowed(label, own, within(namesakes, folder))
            if images:
                named = [image for image in images if _has_name(image, label.name) and not _is_derived(image)]
                if at_home and not named:
                    return at_home
                images = named or images
                most = max(len(own & _subset_of(image)) for image in images)
                return [image for image in images if len(own & _subset_of(image)) == most]
        return at_home

    def _allowed(self, label: Label, own: Subset, images: list[str]) -> list[str]:
        """Less those of another split, and those that have labels of their own subset or nearer to them."""

        def is_allowed(image: str) -> bool:
            split = self.listing.splits.of_file(image)
            if label.split and split and label.split != split:
                return False
            if own <= _subset_of(image):
                return True
            nearest_labels = next((folder for folder in _folders_above(image) if folder in self.labelled.folders), "")
            return _subset_of(image) not in self.labelled.subsets and is_within(label.file, nearest_labels)

        return list(filter(is_allowed, images))


def _shadow_folders(listing: Listing, images: list[str]) -> set[str]:
    """Of the folders that these images are in, those that also hold namesakes of most of the commonest folder's."""
    counts = Counter(map(folder_of, images))
    if len(counts) == 1:
        return set()
    main = max(counts, key=lambda folder: (not _is_derived(f"{folder}/"), counts[folder]))
    repeats = Counter(
        folder
        for image in images
        if folder_of(image) == main
        for folder in set(map(folder_of, listing.images_named(image)))
    )
    return {folder for folder in counts if folder != main and 2 * repeats[folder] > counts[main]}


def _preferring(paths: list[str], is_better: Callable[[str], bool]) -> list[str]:
    return paths if len(paths) < 2 else list(filter(is_better, paths)) or paths


def _folders_above(path: str) -> Iterator[str]:
    """The nearest first, and the root last."""
    while path:
        path = folder_of(path)
        yield path


def _has_name(image: str, name: str) -> bool:
    file_name = name_of(name)
    return comparable(name_of(image)) in (comparable(file_name), comparable(unquote(file_name)))


def _is_derived(image: str) -> bool:
    return DERIVED_FOLDER.search(folder_of(image).lower().replace("_", " ")) is not None


def _stem(path: str) -> str:
    return comparable(stem_of(path))


def _parent(path: str) -> str:
    return comparable(name_of(folder_of(path)))


def _own_subset(label: Label) -> Subset:
    return _subset(f"{folder_of(label.file)}/{label.subset}")


def _subset_of(path: str) -> Subset:
    return _subset(folder_of(path))


@cache
def _subset(folder: str) -> Subset:
    names = set(comparable(folder).split("/")) - IMAGE_FOLDERS - LABEL_FOLDERS - {"", ".", ".."}
    return frozenset(SPLIT_WORDS.get(name, name) for name in names)
