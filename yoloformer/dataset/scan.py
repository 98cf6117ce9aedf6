"""The first pass over the images: is each one whole, how large is it, and what does it look like?"""

from dataclasses import dataclass

import msgspec
import xxhash
from msgspec import Struct

from yoloformer.dataset.classes import ClassPlan
from yoloformer.dataset.near_copies import perceptual_hashes
from yoloformer.dataset.schema import Box, Row, key_of
from yoloformer.formats.findings import Cause, Findings
from yoloformer.formats.listing import stem_of
from yoloformer.formats.record import Record, Split
from yoloformer.support import images
from yoloformer.support.storage import Location

THUMBNAIL_SIDE = 32
UNCOUNTED_CLIPPING = 1.0  # pixels: tools disagree by this much on where an image starts


class Scanned(Struct, array_like=True, gc=False):
    """What the driver keeps of an image. The row stays packed, so that millions of boxes take little memory."""

    key: str
    source: str
    split: Split
    digest: int
    """Of the file."""
    picture: int
    """Of what the file shows, whatever its metadata."""
    hashes: tuple[int, int]
    upright: bool
    """Whether to turn the image as its EXIF tag says."""
    keep_bytes: bool
    packed_row: bytes


@dataclass(frozen=True)
class ScanTask:
    source: str
    root: Location
    packed_records: bytes
    plan: ClassPlan
    max_side: int

    def __call__(self) -> tuple[list[Scanned], Findings]:
        findings = Findings()
        scanned = []
        for record in msgspec.msgpack.decode(self.packed_records, type=list[Record]):
            key = key_of(self.source, record.path)
            kept = sum(item.name in self.plan.label_of for item in record.objects)
            findings.add(Cause.OTHER_CLASS, key, len(record.objects) - kept)
            if record.split == "train" and record.objects and not kept:
                findings.add(Cause.EMPTIED, key)
                continue
            try:
                scanned.append(self._scan(record, key, findings))
            except (images.UnreadableImage, FileNotFoundError):
                findings.add(Cause.UNREADABLE_IMAGE, key)
        return scanned, findings

    def _scan(self, record: Record, key: str, findings: Findings) -> Scanned:
        file = self.root / record.path
        data = file.read_bytes()
        picture = images.Picture.open(data, str(file))
        upright = not (record.size == picture.size(upright=False) != picture.size())
        original = picture.size(upright)
        is_plain_jpeg = picture.is_plain_jpeg
        # Even at an eighth of the size, the decoder reads the whole file and so finds a truncated one.
        thumbnail = picture.pixels(upright, shrink=max(1, min(original) / THUMBNAIL_SIDE))
        stored = images.fitted_size(*original, self.max_side) if max(original) > self.max_side else original
        findings.add(Cause.WRONG_SIZE, key, record.size not in (None, original))
        findings.add(Cause.TURNED if upright else Cause.NOT_TURNED, key, picture.is_turned)
        findings.add(Cause.CONVERTED, key, not is_plain_jpeg and not picture.is_turned)
        findings.add(Cause.SCALED_DOWN, key, stored != original)
        return Scanned(
            key=key,
            source=self.source,
            split=record.split,
            digest=xxhash.xxh3_64_intdigest(data),
            picture=xxhash.xxh3_64_intdigest(thumbnail.data, seed=original[0] << 32 | original[1]),
            hashes=perceptual_hashes(thumbnail),
            upright=upright,
            keep_bytes=is_plain_jpeg and stored == original,
            packed_row=msgspec.msgpack.encode(self._row(record, key, original, stored, findings)),
        )

    def _row(
        self, record: Record, key: str, original: tuple[int, int], stored: tuple[int, int], findings: Findings
    ) -> Row:
        row = Row(stem_of(record.path), self.source, record.path, *stored, *original, [], [], [], [], [], record.id)
        width, height = original
        for item in record.objects:
            if item.name not in self.plan.label_of:
                continue
            box = _scaled(item.box, width, height) if record.relative else item.box
            x0 = max(box[0], 0.0)
            y0 = max(box[1], 0.0)
            x1 = min(box[2], width)
            y1 = min(box[3], height)
            if x1 <= x0 or y1 <= y0:
                findings.add(Cause.EMPTY_BOX, key)
                continue
            findings.add(Cause.CLIPPED, key, max(-box[0], -box[1], box[2] - x1, box[3] - y1) > UNCOUNTED_CLIPPING)
            findings.add(Cause.RESPELLED, key, item.name in self.plan.respelled)
            row.boxes.append(_scaled((x0, y0, x1, y1), stored[0] / width, stored[1] / height))
            row.labels.append(self.plan.label_of[item.name])
            row.difficult.append(item.difficult)
            row.crowd.append(item.crowd)
            row.area.append(item.area or (x1 - x0) * (y1 - y0))
            row.annotation_ids.append(item.id)
        return row


def _scaled(box: Box, across: float, down: float) -> Box:
    return box[0] * across, box[1] * down, box[2] * across, box[3] * down
