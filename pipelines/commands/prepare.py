"""`yoloformer prepare`."""

import argparse

from pipelines.prepare import prepare
from yoloformer.commands.flags import add_settings, given_settings
from yoloformer.data.manifest import PrepareOptions
from yoloformer.errors import UserError
from yoloformer.inspection.summary import show_summary
from yoloformer.recipes import validated
from yoloformer.storage import Location
from yoloformer.terminal import suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SOURCE", nargs="*", help="a folder, an annotation file or a URI")
    parser.add_argument("--out", required=True, metavar="DATASET")
    parser.add_argument(
        "--train-only", action="append", default=[], metavar="SOURCE", help="a source that is all training data"
    )
    parser.add_argument(
        "--rename", action="append", default=[], type=_renaming, metavar="OLD=NEW", help="rename or merge a class"
    )
    parser.add_argument("--replace", action="store_true", help="replace the dataset that --out holds")
    parser.add_argument(
        "--engine",
        choices=("auto", "local", "ray"),
        default="auto",
        help="auto uses Ray on a cluster or for large data",
    )
    add_settings(parser, PrepareOptions, "dataset", skip={"rename"})


def run(arguments: argparse.Namespace) -> None:
    if not arguments.sources and not arguments.train_only:
        raise UserError("Give at least one SOURCE: a folder of labelled images, or an annotation file.")
    options = validated(PrepareOptions, given_settings(arguments, PrepareOptions) | {"rename": dict(arguments.rename)})
    sources, train_only = ([Location.of(text) for text in texts] for texts in (arguments.sources, arguments.train_only))
    dataset = prepare(sources, Location.of(arguments.out), options, train_only, arguments.replace, arguments.engine)
    show_summary(dataset.manifest, with_classes=False)
    suggest("inspect", dataset.location, "--out", f"{dataset.location.name}-report")


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not old.strip() or not new.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW")
    return old, new
