"""`yoloformer download`."""

import argparse

from yoloformer.api.download import download
from yoloformer.commands.flags import keywords
from yoloformer.support.terminal import suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="voc|coco", help="VOC2007 and VOC2012, or COCO 2017")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--mirror", metavar="URL", help="a web folder that holds the same archives")


def run(arguments: argparse.Namespace) -> None:
    source = download(**keywords(arguments))
    suggest("prepare", source.location, "--out", f"datasets/{arguments.name}")
