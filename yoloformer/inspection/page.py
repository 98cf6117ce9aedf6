"""The dataset's page."""

from itertools import chain, cycle
from pathlib import Path

from yoloformer import pages
from yoloformer.config import AugmentConfig, Config
from yoloformer.data.dataset import Dataset
from yoloformer.findings import Cause
from yoloformer.inspection import summary
from yoloformer.inspection.box_sizes import describe_box_sizes
from yoloformer.inspection.galleries import as_augmented, as_stored, rows_by_key, sample_rows
from yoloformer.storage import Location

PAIRS_SHOWN = 4  # per split
POLICIES = (AugmentConfig(policy="basic"), AugmentConfig(policy="randaugment"), AugmentConfig(policy="augmix"))


def write_page(dataset: Dataset, file: Location) -> None:
    pages.require_replaceable(file, "inspect")
    manifest, classes = dataset.manifest, dataset.manifest.classes
    samples = {split: sample_rows(dataset, split) for split in manifest.splits}
    galleries = {split: [as_stored(row, classes) for row in rows] for split, rows in samples.items()}
    galleries["augmented"] = [
        as_augmented(row, classes, policy, place)
        for place, (row, policy) in enumerate(zip(samples["train"], cycle(POLICIES)))
    ]
    shown = {split: copies.pairs[:PAIRS_SHOWN] for split, copies in manifest.near_copies.items()}
    rows = rows_by_key(dataset, chain.from_iterable(chain.from_iterable(shown.values())))
    shares = dataset.box_sizes()
    pages.write_page(
        Path(__file__).with_suffix(".html"),
        file,
        "inspect",
        name=dataset.location.name,
        manifest=manifest,
        warnings=summary.warnings(manifest),
        tables=[table(manifest) for table in (summary.split_table, summary.source_table, summary.class_table)],
        findings=[
            (cause, manifest.findings[key]) for cause in Cause if (key := cause.name.lower()) in manifest.findings
        ],
        box_sizes=describe_box_sizes(shares, Config().image_size) if len(shares) else None,
        copies={split: [as_stored(rows[k], classes) for pair in pairs for k in pair] for split, pairs in shown.items()},
        galleries=galleries,
    )
