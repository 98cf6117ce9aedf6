"""Reading every annotation before any image, so that a mistake in them or in a flag is found at once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import msgspec
import xxhash

from yoloformer.dataset.classes import ClassPlan, plan_classes
from yoloformer.dataset.manifest import PrepareOptions, SourceSummary
from yoloformer.dataset.schema import key_of
from yoloformer.formats import open_sources
from yoloformer.formats.findings import Cause, Findings
from yoloformer.formats.listing import is_within
from yoloformer.formats.record import MAX_BOXES_PER_IMAGE, Record, Source
from yoloformer.formats.yolo import MAX_SHARE
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location

RECORDS_PER_BATCH = 128


@dataclass
class SurveyedSource:
    name: str
    format: str
    root: Location
    train_only: bool
    category_ids: dict[str, dict[str, str]]
    images: int = 0
    batches: list[bytes] = field(default_factory=list)
    """Records, packed."""
    names: Counter[str] = field(default_factory=Counter)
    findings: Findings = field(default_factory=Findings)
    signature: str = ""
    declared_apart: set[str] = field(default_factory=set)
    unlabelled_splits: set[str] = field(default_factory=set)
    """Val or test, if it has no box though the source has some."""


@dataclass(frozen=True)
class Survey:
    sources: list[SurveyedSource]
    plan: ClassPlan
    options: PrepareOptions

    @property
    def images(self) -> int:
        return sum(source.images for source in self.sources)

    def summaries(self) -> list[SourceSummary]:
        renamed = {name: self.plan.classes[label] for name, label in self.plan.label_of.items()}
        return [
            SourceSummary(
                name=source.name,
                format=source.format,
                train_only=source.train_only,
                unlabelled_classes=self.plan.unlabelled[source.name],
                category_ids={
                    split: {identity: renamed.get(name, name) for identity, name in table.items()}
                    for split, table in source.category_ids.items()
                },
                signature=source.signature,
            )
            for source in self.sources
        ]


def survey(places: Sequence[Location], train_only: Sequence[Location], options: PrepareOptions) -> Survey:
    everything = list(dict.fromkeys([*places, *train_only]))
    sources = [
        _read(source, place in train_only)
        for place, group in zip(everything, open_sources(everything), strict=True)
        for source in group
    ]
    for source in sources:
        check_unreadable_share(source, source.findings, options.max_unreadable)
        if not source.images:
            raise UserError(f"{source.root} holds no image with {source.format} labels.")
    apart = {name for source in sources for name in source.declared_apart}
    plan = plan_classes({source.name: source.names for source in sources}, options.classes, options.rename, apart)
    return Survey(sources, plan, options)


def check_unreadable_share(source: SurveyedSource, findings: Findings, limit: float) -> None:
    missing = findings.count(Cause.MISSING_IMAGE)
    lost = missing + findings.count(Cause.UNREADABLE_IMAGE)
    total = source.images + missing
    # In a handful of images, one bad file is a large share but no sign of a wrong folder.
    if lost > max(limit * total, 2 if limit and lost < total else 0):
        example = (findings.get(Cause.MISSING_IMAGE.key) or findings[Cause.UNREADABLE_IMAGE.key]).files[0]
        raise UserError(
            f"{lost} of the {total} images of {source.root} are missing or unreadable, such as {example}. "
            f"Restore them, convert any HEIC or raw files to JPEG, or raise --max-unreadable from {limit:g}."
        )


def _read(source: Source, train_only: bool) -> SurveyedSource:
    surveyed = SurveyedSource(source.name, source.format, source.listing.root, train_only, source.category_ids)
    findings = Findings()
    seen = Counter[str]()
    signature = xxhash.xxh3_128()
    labelled_splits: set[str] = set()
    records = source.read(findings)
    while batch := list(islice(records, RECORDS_PER_BATCH)):
        for record in batch:
            _check_boxes(record, surveyed.root)
            if train_only:
                record.split = "train"
            seen.update(item.name for item in record.objects)
            if record.objects:
                labelled_splits.add(record.split)
        surveyed.images += len(batch)
        surveyed.batches.append(msgspec.msgpack.encode(batch))
        signature.update(surveyed.batches[-1] + str([source.listing.stamp(record.path) for record in batch]).encode())
    surveyed.names = Counter({name: seen[name] for name in (*source.classes, *sorted(seen, key=str.casefold))})
    signature.update(msgspec.msgpack.encode(source.classes))
    surveyed.signature = signature.hexdigest()
    surveyed.declared_apart = source.declared_apart
    if labelled_splits:
        surveyed.unlabelled_splits = {"val", "test"} - labelled_splits
    for image in source.listing.unread_images:
        if is_within(image, source.folder) and not source.listing.images_named(image.rpartition(".")[0]):
            findings.add(Cause.UNREAD_FORMAT, image)
    for finding in findings.values():
        finding.files = [key_of(source.name, file) for file in finding.files]
    surveyed.findings = findings
    return surveyed


def _check_boxes(record: Record, root: Location) -> None:
    if len(record.objects) > MAX_BOXES_PER_IMAGE:
        raise UserError(
            f"{root / record.path} has {len(record.objects):,} boxes, and the limit is {MAX_BOXES_PER_IMAGE:,}. "
            "Cut it into tiles."
        )
    if record.relative or not record.objects or any(max(item.box) > MAX_SHARE for item in record.objects):
        return
    if any(corner % 1 for item in record.objects for corner in item.box):
        raise UserError(
            f"The boxes of {root / record.path} all lie in its first pixel, so they look like shares of its size. "
            "This format takes pixels: multiply them by the image's width and height."
        )
