"""`yoloformer train`."""

import argparse

import psutil

from pipelines.prepare import prepare
from pipelines.train import check, train
from yoloformer import recipes
from yoloformer.commands.flags import add_settings, given_settings
from yoloformer.config import Config, Placement
from yoloformer.data.build import STAGING
from yoloformer.data.dataset import Dataset
from yoloformer.data.manifest import PrepareOptions, is_dataset
from yoloformer.errors import ExitCode, UserError
from yoloformer.inspection.summary import show_summary
from yoloformer.model.files import WEIGHTS_NAME
from yoloformer.storage import Location
from yoloformer.terminal import say, short, suggest
from yoloformer.training.run import SOURCE_DATASET, Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATASET --out RUN [--recipe NAME|FILE] [settings]"
    parser.epilog = "Defaults in brackets are those of the scratch recipe."
    parser.add_argument("dataset", metavar="DATASET", help="a prepared dataset, or a source to prepare first")
    parser.add_argument("--out", required=True, metavar="RUN", help="repeat the command to resume it")
    parser.add_argument(
        "--recipe",
        default=recipes.DEFAULT,
        metavar="NAME|FILE",
        help=f"{', '.join(recipes.NAMED)} or a YAML file; flags override it [{recipes.DEFAULT}]",
    )
    add_settings(parser, Placement, "placement (may change on resume)")
    add_settings(parser, Config, "run")


def run(arguments: argparse.Namespace) -> int:
    config = recipes.load_config(arguments.recipe, given_settings(arguments, Config))
    placement = recipes.validated(Placement, given_settings(arguments, Placement))
    data, out = Location.of(arguments.dataset), Location.of(arguments.out)
    if not data.exists():
        raise UserError(f"{data} does not exist. Give a prepared dataset, or a folder of labelled images.")
    check(config, placement, out)
    if data.is_file() or not (is_dataset(data) or (data / STAGING).exists()):
        uses_mosaics = config.augment.allows_mosaics and config.augment.mosaic != 0
        options = PrepareOptions(image_size=config.image_size, mosaics=int(uses_mosaics))
        dataset = prepare([data], out / SOURCE_DATASET, options)
        show_summary(dataset.manifest, with_classes=False)
    else:
        dataset = Dataset.open(data)
    result = train(dataset, out, config, placement, started=psutil.Process().create_time())
    if not (code := show_outcome(result, out)):
        suggest("eval", dataset.location, "--model", out, *([] if result.scores else ["--split", "train"]))
    return code


def show_outcome(result: Result, out: Location) -> ExitCode:
    if result.status != "finished":
        say(result.message or f"Stopped after step {result.step:,}. Run the same command to resume.")
        return ExitCode.DIVERGED if result.status == "diverged" else ExitCode.INTERRUPTED
    chosen = f"step {result.best_step:,}, the best on {result.chosen_on}" if result.chosen_on else "the last step"
    say(f"Saved {short(out / WEIGHTS_NAME)}, from {chosen}.")
    for split, scores in result.scores.items():
        inflated = "; inflated, since it chose the epoch" if split == result.chosen_on == "test" else ""
        details = f"{scores['voc07']:.4f} at 11 points, {scores['images']:,} images{inflated}"
        say(f"{split} mAP50 {scores['voc']:.4f} ({details})")
        for note in scores["notes"]:
            say(f"Note: {note}")
    return ExitCode.OK
