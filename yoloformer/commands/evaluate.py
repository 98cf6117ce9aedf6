"""`yoloformer eval`."""

import argparse
import json
import re
from typing import Any

import msgspec

from yoloformer.commands.flags import add_device, count, fraction
from yoloformer.data.classes import match_classes
from yoloformer.data.dataset import Dataset
from yoloformer.errors import ExitCode, UserError
from yoloformer.evaluation import coco, voc
from yoloformer.evaluation.coco_results import coco_results
from yoloformer.evaluation.files import read_detections
from yoloformer.evaluation.summary import show_scores
from yoloformer.evaluation.truth import Truth
from yoloformer.inference.detections import Detections
from yoloformer.model.files import model_file
from yoloformer.sources.record import SPLITS
from yoloformer.storage import Location, require_lasting
from yoloformer.terminal import progress_bar, say, short, suggest

Scored = tuple[list[Truth], list[Detections], list[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    scored = parser.add_argument_group("what to score (give one)")
    scored.add_argument("--model", help="a run, a weights file or an export")
    scored.add_argument("--detections", metavar="FILE", help="a detections.jsonl, or COCO's results JSON")
    parser.add_argument("--split", choices=SPLITS, help="default: test, or else val")
    parser.add_argument("--iou", type=fraction, default=0.5, help="the VOC protocol's overlap for a hit [0.5]")
    parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")
    parser.add_argument("--out", metavar="DIR", help="also write index.html, scores.json and COCO results there")
    parser.add_argument("--fail-under", type=fraction, metavar="X", help="exit with 1 if area mAP50 is below X")
    parser.add_argument("--image-size", type=count, metavar="N", help="default: the size the model was trained at")
    add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.model) == bool(arguments.detections):
        raise UserError("Give either --model or --detections.")
    dataset = Dataset.open(arguments.dataset)
    split, out = dataset.split_to_score(arguments.split), Location.of(arguments.out) if arguments.out else None
    if out:
        from yoloformer.pages import require_replaceable

        require_lasting(out, "--out")
        require_replaceable(out / "index.html", "eval")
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
    if out:
        _save(out, Location.of(arguments.model or arguments.detections).name, dataset, report, truths, found)
    if arguments.json:
        print(json.dumps(report))
    else:
        show_scores(report)
        say(f"Wrote {short(out / 'index.html')}" if out else "Add --out DIR for a page that explains the errors.")
        suggest(
            "predict", Location.of(arguments.model) if arguments.model else "MODEL", "IMAGES", "--out", "predictions"
        )
    below = arguments.fail_under is not None and scores.voc < arguments.fail_under
    return ExitCode.BELOW_THRESHOLD if below else ExitCode.OK


def _detect(dataset: Dataset, split: str, arguments: argparse.Namespace) -> Scored:
    model = model_file(Location.of(arguments.model))  # before PyTorch, which takes seconds to import
    from yoloformer.evaluation.scoring import detect_rows
    from yoloformer.inference.detector import Detector

    detector, classes = Detector.load(model, arguments.device, arguments.image_size), dataset.manifest.classes
    known = detector.blueprint.classes
    unknown = [name for name, label in zip(classes, match_classes(classes, known), strict=True) if label < 0]
    if unknown == classes:
        raise UserError(f"The model's classes ({', '.join(known[:5])}) are none of those of {dataset.location}.")
    with progress_bar(hidden=arguments.json) as bar:
        pairs = detect_rows(detector, dataset.rows(split), dataset.manifest)
        truths, found = zip(*bar.track(pairs, dataset.size(split), description="Scoring"), strict=True)
    notes = [f"The model lacks these classes, which score 0: {', '.join(unknown)}."] if unknown else []
    return list(truths), list(found), notes


def _save(
    out: Location, name: str, dataset: Dataset, report: dict[str, Any], truths: list[Truth], found: list[Detections]
) -> None:
    from yoloformer.evaluation.page import write_page  # loads the charts, which takes a second

    report |= write_page(out / "index.html", name, dataset, report, list(zip(truths, found, strict=True)))
    (out / "scores.json").write_bytes(json.dumps(report, indent=1).encode())
    by_source = coco_results(dataset.labels(report["split"]), found, dataset.manifest, report["split"])
    for source, results in by_source.items():
        suffix = "-" + re.sub(r"[^\w.-]", "_", source) if len(by_source) > 1 else ""
        (out / f"coco-results{suffix}.json").write_bytes(msgspec.json.encode(results))
