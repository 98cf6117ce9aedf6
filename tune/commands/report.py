"""`yoloformer report`."""

import argparse

from tune.api.report import report
from tune.report.result import Report
from yoloformer.commands.flags import add_device, keywords
from yoloformer.support.terminal import say, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a sweep, a run, or a folder of those")
    parser.add_argument("--out", metavar="DIR", help="default: report, inside a sweep or else in the current folder")
    parser.add_argument("--baseline", metavar="ARM", help="default: the sweep's own, or else the first arm")
    parser.add_argument("--mlflow", metavar="true|false", help="log the report to MLflow [true]")
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    result = report(*arguments.folders, **keywords(arguments, "folders"))
    say(*result.summary())
    suggest_training(result)


def suggest_training(result: Report) -> None:
    if result.best and result.recipe:
        suggest("train", result.arms[result.best].dataset, "--recipe", result.recipe, "--out", "runs/best")
