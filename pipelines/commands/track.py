"""`yoloformer track`."""

import argparse
import sys
import threading
from contextlib import suppress

from pipelines.tracker import how_to_open, tracking_uri
from yoloformer.errors import UserError
from yoloformer.storage import Location
from yoloformer.terminal import say
from yoloformer.training.run import Launch, Run, Tracking

SYNC_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="sent to MLFLOW_TRACKING_URI, or to the store beside it")
    parser.add_argument("--follow", action="store_true", help=argparse.SUPPRESS)  # how `train` calls this command


def run(arguments: argparse.Namespace) -> None:
    if not arguments.run and not arguments.follow:
        raise UserError("Give a RUN: the --out folder of `yoloformer train`.")
    from pipelines.tracking import Mirror, MlflowException  # takes seconds, which `--help` should not

    where = arguments.run or sys.stdin.readline().rstrip("\n")
    if not where:  # the driver ended before it began the run
        return
    folder = Run(Location.of(where))
    uri, launch, mirror = tracking_uri(folder.location), folder.read(Launch), None
    if arguments.follow:
        ended = threading.Event()
        threading.Thread(target=_wait_for_the_driver, args=(ended,), daemon=True).start()
        while not ended.is_set():
            with suppress(Exception):  # whatever an outage raises, the next round sends what this one missed
                mirror = mirror or Mirror(folder, uri)
                mirror.send_metrics()
            ended.wait(SYNC_SECONDS)
        if launch and (now := folder.read(Launch)) and now.id != launch.id:  # a newer launch has its own mirror
            return
    try:
        (mirror or Mirror(folder, uri)).close()
    except MlflowException as error:
        raise UserError(f"MLflow at {uri} did not take the run: {error.message[:200]}") from None
    if tracking := folder.read(Tracking):
        say(f"MLflow: {how_to_open(tracking)}")


def _wait_for_the_driver(ended: threading.Event) -> None:
    sys.stdin.readline()
    ended.set()
