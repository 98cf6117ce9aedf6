"""From the entries of an annotation file to records, for formats whose entries name their image."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from yoloformer.formats.findings import Cause, Findings
from yoloformer.formats.listing import Listing
from yoloformer.formats.pairing import Label, pair
from yoloformer.formats.record import Box, Object, Record
from yoloformer.support.errors import UserError


class Entry(NamedTuple):
    label: Label
    objects: list[Object | None]
    """None for a shape without an area, such as a point or a line."""
    size: tuple[float, float] | None
    """None if the boxes are in shares of the image."""


def records_of(listing: Listing, entries: Sequence[Entry], findings: Findings) -> Iterator[Record]:
    first_of: dict[str, Entry] = {}
    for entry, image in zip(entries, pair(listing, [entry.label for entry in entries]), strict=True):
        if image is None:
            findings.add(Cause.MISSING_IMAGE, f"{entry.label.file}: {entry.label.name}")
            continue
        first = first_of.setdefault(image, entry)
        if first.objects != entry.objects:
            raise UserError(
                f"{listing.root / image} is labelled twice, in different ways: in {listing.root / first.label.file} "
                f"and in {listing.root / entry.label.file}. Keep one."
            )
        if first is not entry:
            continue
        objects = [item for item in entry.objects if item]
        findings.add(Cause.NO_BOX, image, len(entry.objects) - len(objects))
        if entry.objects and not objects:
            findings.add(Cause.NO_USABLE_BOX, image)
        else:
            split = entry.label.split or listing.splits.of_file(image) or "train"
            yield Record(image, split, objects, entry.size, relative=entry.size is None)


def bounds(points: Sequence[Sequence[float]]) -> Box:
    xs = [point[0] for point in points]
    ys = [point[1] for point in points]
    return min(xs), min(ys), max(xs), max(ys)
