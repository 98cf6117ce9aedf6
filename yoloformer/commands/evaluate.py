"""`yoloformer eval`."""

import argparse
import json
from typing import Any

from yoloformer.commands.flags import add_device, fraction
from yoloformer.data.classes import match_classes
from yoloformer.data.dataset import Dataset
from yoloformer.errors import ExitCode, UserError
from yoloformer.evaluation import coco, voc
from yoloformer.evaluation.files import read_detections
from yoloformer.evaluation.truth import Truth
from yoloformer.inference.detections import Detections
from yoloformer.model.files import weights_file
from yoloformer.sources.record import SPLITS
from yoloformer.storage import Location
from yoloformer.terminal import progress_bar, say, show_table, suggest

Scored = tuple[list[Truth], list[Detections], list[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    scored = parser.add_argument_group("what to score (give one)")
    scored.add_argument("--model", help="a run or a weights file")
    scored.add_argument("--detections", metavar="FILE", help="a detections.jsonl, or COCO's results JSON")
    parser.add_argument("--split", choices=SPLITS, help="default: test, or else val")
    parser.add_argument("--iou", type=fraction, default=0.5, help="the VOC protocol's overlap for a hit [0.5]")
    parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")
    parser.add_argument("--out", metavar="DIR", help="also save the scores there, as scores.json")
    parser.add_argument("--fail-under", type=fraction, metavar="X", help="exit with 1 if area mAP50 is below X")
    add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.model) == bool(arguments.detections):
        raise UserError("Give either --model or --detections.")
    dataset = Dataset.open(arguments.dataset)
    split = arguments.split or ("test" if dataset.size("test") else "val")
    if not dataset.size(split):
        held = " or ".join(name for name in SPLITS if dataset.size(name))
        raise UserError(f"{dataset.location} has no {split} images. Use --split {held}.")
    if arguments.model:
        truths, found, notes = _detect(dataset, split, arguments)
    else:
        rows = list(dataset.labels(split))
        truths = [Truth.of(row) for row in rows]
        found, notes = read_detections(Location.of(arguments.detections), rows, dataset.manifest, split)
    classes = dataset.manifest.classes
    scores = voc.score_matches([voc.match(*pair, arguments.iou) for pair in zip(truths, found, strict=True)], classes)
    if crowded := coco.images_over_the_cap(truths):
        notes.append(f"{crowded} images have over {coco.CAP} objects of a class; COCO's cap lowers its figures there.")
    report = {
        "split": split,
        "iou": arguments.iou,
        **scores.as_json(),
        "coco": coco.coco_figures(truths, found, len(classes)),
        "near_copy_share": dataset.manifest.near_copy_share(split),
        "notes": notes + dataset.manifest.near_copy_notes(split),
    }
    if arguments.out:
        (Location.of(arguments.out) / "scores.json").write_bytes(json.dumps(report, indent=1).encode())
    if arguments.json:
        print(json.dumps(report))
    else:
        _show(report)
        suggest(
            "predict", Location.of(arguments.model) if arguments.model else "MODEL", "IMAGES", "--out", "predictions"
        )
    below = arguments.fail_under is not None and scores.voc < arguments.fail_under
    return ExitCode.BELOW_THRESHOLD if below else ExitCode.OK


def _detect(dataset: Dataset, split: str, arguments: argparse.Namespace) -> Scored:
    model = weights_file(Location.of(arguments.model))  # before PyTorch, which takes seconds to import
    from yoloformer.evaluation.scoring import detect_rows
    from yoloformer.inference.detector import Detector

    detector, classes = Detector.load(model, arguments.device), dataset.manifest.classes
    known = detector.blueprint.classes
    unknown = [name for name, label in zip(classes, match_classes(classes, known), strict=True) if label < 0]
    if unknown == classes:
        raise UserError(f"The model's classes ({', '.join(known[:5])}) are none of those of {dataset.location}.")
    with progress_bar(hidden=arguments.json) as bar:
        pairs = detect_rows(detector, dataset.rows(split), dataset.manifest)
        truths, found = zip(*bar.track(pairs, dataset.size(split), description="Scoring"), strict=True)
    notes = [f"The model lacks these classes, which score 0: {', '.join(unknown)}."] if unknown else []
    return list(truths), list(found), notes


def _show(report: dict[str, Any]) -> None:
    def figure(value: float | None, absent: str) -> str:
        return absent if value is None else f"{value:.4f}"

    at = round(report["iou"] * 100)
    say(f"Scores on the {report['split']} split, {report['images']:,} images\n")
    rows = [
        [name, score["boxes"], figure(score["voc"], "no true box"), figure(score["voc07"], "left out")]
        for name, score in report["classes"].items()
    ]
    mean = [
        f"mAP{at}",
        sum(s["boxes"] for s in report["classes"].values()),
        figure(report["voc"], ""),
        figure(report["voc07"], ""),
    ]
    show_table(["Class", "Boxes", f"AP{at} area", f"AP{at} 11-point"], [*rows, mean])
    for names in (coco.FIGURES[:6], coco.FIGURES[6:]):
        say("COCO  " + "  ".join(f"{name} {figure(report['coco'][name], 'n/a')}" for name in names))
    for note in report["notes"]:
        say(f"Note: {note}")
