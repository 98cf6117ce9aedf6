"""`yoloformer track`."""

import argparse

from pipelines.tracker import how_to_open
from tune.api.track import track
from yoloformer.support.errors import UserError
from yoloformer.support.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        nargs="?",
        help="a run, sweep or report; sent to MLFLOW_TRACKING_URI, or the store beside it",
    )
    parser.add_argument("--follow", action="store_true", help=argparse.SUPPRESS)  # how a `Tracker` starts the follower


def run(arguments: argparse.Namespace) -> None:
    if arguments.follow:
        from tune.follower import follow  # MLflow takes seconds to import, which `--help` should not

        follow()
    elif arguments.run:
        say(f"MLflow: {how_to_open(track(arguments.run))}")
    else:
        raise UserError("Give a RUN: the --out folder of `yoloformer train`.")
