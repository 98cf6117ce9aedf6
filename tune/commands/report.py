"""`yoloformer report`."""

import argparse

from tune.record import Sweep
from tune.report.collect import collect
from yoloformer.commands.flags import add_device
from yoloformer.errors import UserError
from yoloformer.storage import Location, require_lasting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a sweep, a run, or a folder of those")
    parser.add_argument("--out", metavar="DIR", help="default: report, inside a sweep or else in the current folder")
    parser.add_argument("--baseline", metavar="ARM", help="default: the sweep's own, or else the first arm")
    parser.add_argument("--mlflow", choices=("true", "false"), default="true", help="log the report to MLflow [true]")
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    folders = [Location.of(folder) for folder in arguments.folders]
    found = collect(folders)
    sweep = folders[0] if len(folders) == 1 and Sweep.read(folders[0]) else None
    out = Location.of(arguments.out or (sweep / "report" if sweep else "report"))
    require_lasting(out, "--out")
    if out.is_file() or (out.entries() and not (out / "arms.csv").exists() and not (out / "index.html").exists()):
        raise UserError(f"{out} is not empty, and is not an earlier report. Give another --out.")
    from tune.report.output import suggest_training, write_report  # PyTorch takes seconds, so mistakes come first

    name = ", ".join(folder.name for folder in folders[:3]) + " and others" * (len(folders) > 3)
    analysis = write_report(found, name, out, arguments.baseline, arguments.device)
    if arguments.mlflow == "true":
        from tune.tracking import log_report

        log_report(out, sweep, found.folders[0])
    suggest_training(analysis, out)
