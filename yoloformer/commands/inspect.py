"""`yoloformer inspect`."""

import argparse
import json

from yoloformer.data.dataset import Dataset
from yoloformer.inspection.summary import show_summary, warnings
from yoloformer.storage import Location
from yoloformer.terminal import say, short, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")
    parser.add_argument("--out", metavar="DIR", help="also write index.html there, with charts and galleries")


def run(arguments: argparse.Namespace) -> None:
    dataset = Dataset.open(arguments.dataset)
    dataset.check_shards()
    page = Location.of(arguments.out) / "index.html" if arguments.out else None
    if page:
        from yoloformer.inspection.page import write_page  # loads the augmentation, which takes seconds

        write_page(dataset, page)
    if arguments.json:
        document = dataset.manifest.model_dump(mode="json", exclude={"splits": {"__all__": {"shards"}}})
        print(json.dumps(document | {"warnings": warnings(dataset.manifest)}))
        return
    show_summary(dataset.manifest, with_classes=True)
    say(f"Wrote {short(page)}" if page else "Add --out DIR for a page with galleries, box sizes and every file.")
    suggest("train", dataset.location, "--out", f"runs/{dataset.location.name}")
