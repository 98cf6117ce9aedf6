"""Pascal VOC XML: the devkit's layout, CVAT's and Roboflow's exports, and XML files beside their images."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from lxml import etree

from yoloformer.formats.findings import Cause, Findings
from yoloformer.formats.listing import Listing, as_posix, closeness, comparable, folder_of, is_within, stem_of
from yoloformer.formats.record import SPLIT_WORDS, Object, Record, Source, Split, finite_number, split_named_in
from yoloformer.support.errors import UserError

LISTS_FOLDER = "imagesets/main"
MASK_FOLDERS = ("/SegmentationClass/", "/SegmentationObject/")
CORNERS = ("xmin", "ymin", "xmax", "ymax")
PARSER = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False, remove_comments=True)


@dataclass
class Collection:
    """The XML files below one folder, and the split lists that go with them."""

    listing: Listing
    folder: str
    files: list[str]
    lists: dict[str, str]
    """Each list's path by its stem, such as `trainval`."""

    def source(self, beside_a_test_split: bool) -> Source:
        return Source("VOC", self.listing, partial(self._read, beside_a_test_split), self.folder)

    @property
    def has_test_split(self) -> bool:
        return "test" in self.lists

    def _read(self, beside_a_test_split: bool, findings: Findings) -> Iterator[Record]:
        wanted = self._listed(beside_a_test_split, findings) if self.lists else self._all()
        annotated = set()
        for (path, split), data in zip(wanted, self.listing.read_all([path for path, _ in wanted]), strict=True):
            where = str(self.listing.root / path)
            root = _parse(data, where)
            if root.tag != "annotation":
                continue
            image = self._image_of(path, path) or self._image_of(path, as_posix(root.findtext("filename") or ""))
            if image is None:
                findings.add(Cause.MISSING_IMAGE, path)
                continue
            annotated.add(image)
            yield Record(image, split, _objects(root, where, partial(findings.add, Cause.NO_BOX, path)), _size(root))
        if not self.lists:
            for image in self.listing.images:
                if image not in annotated and self._holds(image):
                    findings.add(Cause.NO_ANNOTATION, image)

    def _all(self) -> list[tuple[str, Split]]:
        return [(path, split_named_in(folder_of(path)) or "train") for path in self.files]

    def _listed(self, beside_a_test_split: bool, findings: Findings) -> list[tuple[str, Split]]:
        lists = dict(self.lists)
        if "trainval" in lists and (beside_a_test_split or not {"train", "val"} <= set(lists)):
            lists = {stem: path for stem, path in lists.items() if stem == "trainval" or SPLIT_WORDS[stem] == "test"}
        else:
            lists.pop("trainval", None)
        by_name = {comparable(stem_of(path)): path for path in self.files}
        for path in self.files:  # CVAT lists `folder/name` for `Annotations/folder/name.xml`
            by_name[comparable(path[len(self.folder) :].lstrip("/").partition("/")[2][: -len(".xml")])] = path
        wanted: dict[tuple[str, Split], None] = {}
        for stem, list_path in lists.items():
            for line in filter(None, map(str.strip, self.listing.file(list_path).read_text().splitlines())):
                entries = (line, line.rsplit(maxsplit=1)[0], line.split()[0])  # a name may hold spaces
                names = [comparable(form) for entry in entries for form in (entry, stem_of(as_posix(entry)))]
                if file := next((by_name[name] for name in names if name in by_name), None):
                    wanted[file, SPLIT_WORDS[stem]] = None
                else:
                    findings.add(Cause.NO_ANNOTATION, f"{list_path}: {line}")
        for path in sorted(set(self.files) - {path for path, _ in wanted}):
            findings.add(Cause.UNLISTED, path)
        return sorted(wanted)

    def _holds(self, image: str) -> bool:
        return is_within(image, self.folder) and not any(mask in f"/{image}" for mask in MASK_FOLDERS)

    def _image_of(self, annotation: str, name: str) -> str | None:
        split = split_named_in(folder_of(annotation))
        candidates = [
            image
            for image in self.listing.images_named(name)
            if self._holds(image) and (split is None or split_named_in(folder_of(image)) in (None, split))
        ]
        return max(candidates, key=partial(closeness, annotation), default=None)


def find(listing: Listing) -> list[Collection]:
    """One collection per folder that has split lists, such as VOC2007 and VOC2012, and one for all other XML."""
    lists: dict[str, dict[str, str]] = defaultdict(dict)
    for path in listing.annotations_ending(".txt"):
        if folder_of(path).lower().endswith(LISTS_FOLDER) and stem_of(path).lower() in SPLIT_WORDS:
            lists[posixpath.dirname(posixpath.dirname(folder_of(path)))][stem_of(path).lower()] = path
    files: dict[str, list[str]] = defaultdict(list)
    for path in listing.annotations_ending(".xml"):
        files[max((folder for folder in lists if is_within(path, folder)), key=len, default="")].append(path)
    return [Collection(listing, folder, paths, lists.get(folder, {})) for folder, paths in sorted(files.items())]


def _parse(data: bytes, where: str) -> etree._Element:
    try:
        root = etree.fromstring(data, PARSER)
    except etree.XMLSyntaxError as error:
        raise UserError(f"{where} is not well-formed XML: {error.msg}. Mend or remove it.") from None
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and declarations.entities():
        raise UserError(f"{where} declares XML entities, which are not expanded. Write their text in place.")
    if root.tag.startswith("{"):
        for element in root.iter(etree.Element):
            element.tag = etree.QName(element).localname
    return root


def _size(root: etree._Element) -> tuple[float, float]:
    try:
        return float(root.findtext("size/width") or 0), float(root.findtext("size/height") or 0)
    except ValueError:
        return 0, 0


def _objects(root: etree._Element, where: str, count_boxless: partial[None]) -> list[Object]:
    objects = []
    for element in root.iterchildren("object"):
        fields = {child.tag: child for child in element}  # direct children only: a `part` has a name and box too
        if "bndbox" not in fields:
            count_boxless()
            continue
        place = f"{where}, line {element.sourceline}"
        name = fields["name"].text if "name" in fields else None
        if not name or name.isspace():
            raise UserError(f"{place}: this object has no <name>. Give it a class, or remove it.")
        corners = {child.tag: child.text for child in fields["bndbox"]}
        x0, y0, x1, y1 = (finite_number(corners.get(corner), f"{place}, <{corner}>") for corner in CORNERS)
        difficult = "difficult" in fields and (fields["difficult"].text or "").strip().lower() in ("1", "1.0", "true")
        # Corners are 1-based and inclusive. A box that is a line or a point in the file is a slip of the mouse.
        box = (x0 - 1, y0 - 1, x1, y1) if x1 > x0 and y1 > y0 else (x0, y0, x1, y1)
        objects.append(Object(name, box, difficult))
    return objects
