"""`yoloformer train`."""

import argparse

import psutil

from pipelines.api.train import COMMAND_BEGAN, train
from yoloformer import recipes
from yoloformer.commands.flags import add_settings, keywords, with_unset
from yoloformer.config import Config, Placement
from yoloformer.support.terminal import say, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATASET --out RUN [--recipe NAME|FILE] [settings]"
    parser.epilog = "Defaults in brackets are those of the scratch recipe."
    parser.add_argument("dataset", metavar="DATASET", help="a prepared dataset, or a source to prepare first")
    parser.add_argument("--out", required=True, metavar="RUN", help="repeat the command to resume it")
    parser.add_argument(
        "--recipe",
        metavar="NAME|FILE",
        help=f"{', '.join(recipes.NAMED)} or a YAML file; flags override it [{recipes.DEFAULT}]",
    )
    add_settings(parser, Placement, "placement (may change on resume)")
    add_settings(parser, Config, "run")


def run(arguments: argparse.Namespace) -> None:
    began = COMMAND_BEGAN.set(psutil.Process().create_time())
    try:
        trained = train(**with_unset(keywords(arguments), Config, Placement))
    finally:
        COMMAND_BEGAN.reset(began)
    say(*trained.summary())
    split = [] if trained.scores else ["--split", "train"]
    suggest("eval", trained.dataset, "--model", trained.location, *split)
