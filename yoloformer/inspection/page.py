"""The dataset's page: one HTML file that needs no network and runs no script."""

from itertools import chain, cycle
from pathlib import Path

import jinja2

from yoloformer.config import AugmentConfig, Config
from yoloformer.data.dataset import Dataset
from yoloformer.errors import UserError
from yoloformer.findings import Cause
from yoloformer.inspection import summary
from yoloformer.inspection.box_sizes import describe_box_sizes
from yoloformer.inspection.galleries import as_augmented, as_stored, rows_by_key, sample_rows
from yoloformer.storage import Location

PAIRS_SHOWN = 4  # per split
GENERATOR = '<meta name="generator" content="yoloformer">'
POLICIES = (AugmentConfig(policy="basic"), AugmentConfig(policy="randaugment"), AugmentConfig(policy="augmix"))


def write_page(dataset: Dataset, file: Location) -> None:
    if file.exists() and GENERATOR.encode() not in file.read_bytes():
        raise UserError(f"{file} is not a page of yoloformer's, and would be overwritten. Give another --out.")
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
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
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
    file.write_bytes(page.encode())
