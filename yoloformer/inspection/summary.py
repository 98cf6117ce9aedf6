"""A dataset's manifest as tables and warnings, for the terminal and for the page."""

from yoloformer.data.manifest import Manifest
from yoloformer.errors import first_few
from yoloformer.findings import Cause
from yoloformer.sources.record import SPLITS
from yoloformer.terminal import Table, say, show_table

FEW_BOXES = 10


def split_table(manifest: Manifest) -> Table:
    return Table(
        ["Split", "Images", "Backgrounds", "Boxes", "Difficult", "Crowd"],
        [[name, p.images, p.backgrounds, p.boxes, p.difficult, p.crowd] for name, p in manifest.splits.items()],
    )


def source_table(manifest: Manifest) -> Table:
    return Table(
        ["Images by source", "Format", *SPLITS],
        [
            [source.name, source.format, *(manifest.splits[split].images_by_source[source.name] for split in SPLITS)]
            for source in manifest.sources
        ],
    )


def class_table(manifest: Manifest) -> Table:
    return Table(
        ["Boxes by class", *SPLITS],
        [[name, *(manifest.splits[split].boxes_by_class[name] for split in SPLITS)] for name in manifest.classes],
    )


def warnings(manifest: Manifest) -> list[str]:
    """What could make training or its scores mislead."""
    train, notes = manifest.splits["train"], []
    if not train.images:
        notes.append("There are no training images, so this dataset can only be scored on.")
    elif rare := [f"{name} ({n})" for name in manifest.classes if (n := train.boxes_by_class[name]) < FEW_BOXES]:
        notes.append(f"{len(rare)} classes have under {FEW_BOXES} training boxes: {first_few(rare)}.")
    if train.images and not manifest.splits["val"].images:
        notes.append("There is no val split, so training will keep its last weights.")
    for source in manifest.sources:
        if source.unlabelled_classes:
            notes.append(
                f"{source.name} has no labels for {first_few(source.unlabelled_classes)}. "
                "Any such objects in it count as background."
            )
    return notes + manifest.near_copy_notes("val") + manifest.near_copy_notes("test")


def show_summary(manifest: Manifest, with_classes: bool) -> None:
    say(f"{len(manifest.classes)} classes: {first_few(manifest.classes)}\n")
    for table in (split_table, source_table, *([class_table] if with_classes else [])):
        show_table(*table(manifest))
    for cause in Cause:
        if finding := manifest.findings.get(cause.name.lower()):
            more = " and others" if len(finding.files) > 1 else ""
            say(f"{finding.count:>7,}  {cause} ({finding.files[0]}{more})")
    for warning in warnings(manifest):
        say(f"Note: {warning}")
