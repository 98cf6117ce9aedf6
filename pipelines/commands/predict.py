"""`yoloformer predict`."""

import argparse
import json
from collections import Counter

from pipelines.placement import on_a_cluster
from yoloformer.commands.flags import add_device, count, fraction
from yoloformer.errors import UserError
from yoloformer.inference.detections import DISPLAY_CONFIDENCE
from yoloformer.inference.inputs import Input, detect_inputs, find_inputs, require_a_frame
from yoloformer.inference.pictures import PictureWriter, picture_files
from yoloformer.model.files import export_format, model_file
from yoloformer.sources.record import SPLITS
from yoloformer.storage import Location, require_lasting
from yoloformer.terminal import progress_bar, say, short, suggest

RESULTS = "detections.jsonl"
MOST_SKIPS_SHOWN = 20

Outcome = tuple[Location, int, Counter[str], dict[str, str]]
"""The results, the number of frames, the detections by class, and why each skipped input was skipped."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run, a weights file or an export")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="images, videos, folders, glob patterns or datasets")
    parser.add_argument("--out", required=True, metavar="DIR", help=f"for the drawn pictures and {RESULTS}")
    parser.add_argument(
        "--confidence",
        type=fraction,
        default=DISPLAY_CONFIDENCE,
        help=f"lowest score to report [{DISPLAY_CONFIDENCE}]; use 0.001 for detections that `eval` will score",
    )
    parser.add_argument("--no-pictures", action="store_true", help=f"write {RESULTS} only")
    parser.add_argument("--attention", type=count, metavar="BLOCK", help="draw this block's attention map, from 1")
    parser.add_argument("--image-size", type=count, metavar="N", help="default: the size it was trained at")
    parser.add_argument("--split", choices=SPLITS, help="of a dataset; default: test, or else val")
    parser.add_argument(
        "--engine",
        choices=("auto", "local", "ray"),
        default="auto",
        help="ray writes Parquet; auto uses it on a cluster",
    )
    parser.add_argument("--workers", type=count, metavar="N", help="model actors on Ray; default: as many as fit")
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    model, out = model_file(Location.of(arguments.model)), Location.of(arguments.out)
    require_lasting(out, "--out")
    if out.is_file():
        raise UserError(f"--out {out} is a file. Give a folder.")
    inputs = find_inputs(arguments.inputs, out, arguments.split)
    if arguments.engine == "ray" or (arguments.engine == "auto" and (on_a_cluster() or arguments.workers)):
        if arguments.attention:
            raise UserError("--attention draws pictures, and Ray writes only Parquet. Add --engine local.")
        from pipelines.ray_predict import Scorer, predict_on_ray

        scorer = Scorer(model, arguments.device, arguments.image_size, arguments.confidence)
        results, frames, counts, skipped = predict_on_ray(scorer, inputs, out, arguments.workers)
    else:
        results, frames, counts, skipped = _predict_here(model, inputs, out, arguments)
    for name, why in list(skipped.items())[:MOST_SKIPS_SHOWN]:
        say(f"Skipped {name}: {why}")
    found = ", ".join(f"{number:,} {name}" for name, number in counts.most_common()) or "nothing"
    say(f"Found {found} in {frames:,} images" + (f", and skipped {len(skipped):,}." if skipped else "."))
    say(f"Wrote {short(results)}")
    if export_format(model):
        suggest("eval", "DATASET", "--model", model)
    else:
        suggest("export", Location.of(arguments.model), "--format", "onnx", "--out", "model.onnx")


def _predict_here(model: Location, inputs: list[Input], out: Location, arguments: argparse.Namespace) -> Outcome:
    pictures = {} if arguments.no_pictures else picture_files(inputs, out)
    is_foreign = out.exists() and not (out / RESULTS).exists()
    if is_foreign and (clash := next((file for file in pictures.values() if file.exists()), None)):
        raise UserError(f"{clash} is not from `predict`, and would be overwritten. Give another --out.")
    from yoloformer.inference import attention_maps  # PyTorch takes seconds to import, so mistakes come first
    from yoloformer.inference.detector import Detector

    detector, block = Detector.load(model, arguments.device, arguments.image_size), arguments.attention
    if block and block > (blocks := len(attention_maps.attention_blocks(detector.backend))):
        raise UserError(f"--attention {block}: this model's attention blocks are 1 to {blocks}.")
    frames, counts, skipped = 0, Counter[str](), dict[str, str]()
    if not (out / RESULTS).exists():
        (out / RESULTS).write_bytes(b"")  # marks the folder as ours, so that an interrupted command can be repeated
    with (out / RESULTS).writing() as results, PictureWriter(pictures) as writer, progress_bar() as bar:
        task = bar.add_task("Predicting", total=len(inputs))
        for frame, found in detect_inputs(
            detector, inputs, arguments.confidence, lambda one, why: skipped.setdefault(one.name, why)
        ):
            results.write(json.dumps(frame.line(found)).encode() + b"\n")
            frames += 1
            counts.update(detection.label for detection in found)
            if frame.input in pictures:
                background = frame.pixels
                if block:
                    (attention,) = attention_maps.attention_maps(
                        detector.backend, background, detector.image_size, block
                    )
                    background = attention_maps.overlay(background, attention)
                writer.write(frame, found, background)
            bar.advance(task, frame.share)
        require_a_frame(frames, skipped)
    return out / RESULTS, frames, counts, skipped
