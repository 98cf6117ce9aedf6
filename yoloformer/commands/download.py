"""`yoloformer download`."""

import argparse
from pathlib import Path

from yoloformer.sources.archives import ARCHIVES, install
from yoloformer.storage import Location, cache_root, require_lasting
from yoloformer.terminal import suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=ARCHIVES, help="VOC2007 and VOC2012, or COCO 2017")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--mirror", metavar="URL", help="a web folder that holds the same archives")


def run(arguments: argparse.Namespace) -> None:
    out = Location.of(arguments.out)
    require_lasting(out, "--out")
    downloads = Path(out.path) / ".downloads" if out.is_local else cache_root() / "downloads"
    for archive in ARCHIVES[arguments.name]:
        install(archive.at_mirror(arguments.mirror) if arguments.mirror else archive, out, downloads)
    suggest("prepare", out, "--out", f"datasets/{arguments.name}")
