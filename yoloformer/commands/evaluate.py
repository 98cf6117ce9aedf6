"""`yoloformer eval`."""

import argparse
import json

from yoloformer.api.evaluate import BelowThreshold, evaluate
from yoloformer.commands.flags import add_choice, add_device, keywords
from yoloformer.formats.split_names import Split
from yoloformer.support.errors import ExitCode
from yoloformer.support.storage import Location
from yoloformer.support.terminal import say, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    scored = parser.add_argument_group("what to score (give one)")
    scored.add_argument("--model", help="a run, a weights file or an export")
    scored.add_argument(
        "--detections", metavar="PATH", help="a detections.jsonl, COCO's results JSON, or a folder of YOLO text"
    )
    parser.add_argument(
        "--categories",
        metavar="ID=NAME,...|FILE",
        help="what the detections' ids mean; or a COCO JSON, data.yaml or classes.txt",
    )
    parser.add_argument(
        "--first-category", metavar="N", help="the id of the first class in a list, or in the dataset's [0]"
    )
    add_choice(parser, "--split", Split, "default: test, or else val")
    parser.add_argument("--iou", metavar="X", help="the VOC protocol's IoU threshold for a true positive [0.5]")
    parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")
    parser.add_argument("--out", metavar="DIR", help="also write index.html, scores.json and COCO results there")
    parser.add_argument("--fail-under", metavar="X", help="exit with 1 if area mAP50 is below X")
    parser.add_argument("--image-size", metavar="N", help="default: the size the model was trained at")
    add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    code = ExitCode.OK
    try:
        scores = evaluate(**keywords(arguments, "json"))
    except BelowThreshold as below:
        scores = below.scores
        code = ExitCode.BELOW_THRESHOLD
    if arguments.json:
        print(json.dumps(scores.as_json()))
        return code
    say(*scores.summary())
    if not arguments.out:
        say("Add --out DIR for a page that explains the errors.")
    suggest("predict", Location.of(arguments.model) if arguments.model else "MODEL", "IMAGES", "--out", "predictions")
    return code
