"""`yoloformer predict`."""

import argparse
import glob
import json
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from yoloformer import images
from yoloformer.commands.flags import add_device, fraction
from yoloformer.drawing import draw_detections
from yoloformer.errors import UserError
from yoloformer.inference.detections import DISPLAY_CONFIDENCE
from yoloformer.model.files import weights_file
from yoloformer.sources.listing import Listing, is_within, stem_of
from yoloformer.storage import Location
from yoloformer.terminal import progress_bar, say, short, suggest

RESULTS = "detections.jsonl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run or a weights file")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="image files, folders or glob patterns")
    parser.add_argument("--out", required=True, metavar="DIR", help=f"for the drawn pictures and {RESULTS}")
    parser.add_argument(
        "--confidence",
        type=fraction,
        default=DISPLAY_CONFIDENCE,
        help=f"lowest score to report [{DISPLAY_CONFIDENCE}]; use 0.001 for detections that `eval` will score",
    )
    parser.add_argument("--no-pictures", action="store_true", help=f"write {RESULTS} only")
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    model, out = weights_file(Location.of(arguments.model)), Location.of(arguments.out)
    files = _image_files(arguments.inputs, out)
    pictures = _picture_files(files, out)
    if not arguments.no_pictures and not (out / RESULTS).exists():
        _require_nothing_overwritten(pictures, out)
    from yoloformer.inference.detector import Detector  # PyTorch takes seconds to import, so mistakes come first

    detector = Detector.load(model, arguments.device)
    unreadable: list[Location] = []
    counts: Counter[str] = Counter()
    if not (out / RESULTS).exists():
        (out / RESULTS).write_bytes(b"")  # marks the folder as ours, so that an interrupted command can be repeated
    with (out / RESULTS).writing() as results, progress_bar() as bar:
        readable = _decoded(bar.track(files, description="Predicting"), unreadable)
        while batch := list(islice(readable, detector.batch_size)):
            detected = detector.detect([pixels for _, pixels in batch], arguments.confidence)
            for (file, pixels), found in zip(batch, detected, strict=True):
                results.write(json.dumps(found.as_json(short(file))).encode() + b"\n")
                counts.update(detection.label for detection in found)
                if not arguments.no_pictures:
                    pictures[file].write_bytes(images.encode_jpeg(np.asarray(draw_detections(pixels, found)), 90))
    if len(unreadable) == len(files):
        raise UserError(f"No input is a readable image; the first is {files[0]}. Give {', '.join(images.FORMATS)}.")
    for file in unreadable:
        say(f"Skipped {short(file)}: it is truncated or is not an image.")
    found_text = ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "nothing"
    skipped = f", and skipped {len(unreadable):,}" if unreadable else ""
    say(f"Found {found_text} in {len(files) - len(unreadable):,} images{skipped}. Wrote {short(out / RESULTS)}.")
    suggest("eval", "DATASET", "--model", Location.of(arguments.model))


def _image_files(inputs: Sequence[str], out: Location) -> list[Location]:
    files = []
    for text in inputs:
        place = Location.of(text)
        matches = [place] if place.exists() else map(Location.of, sorted(glob.glob(text, recursive=True)))  # noqa: PTH207
        found = [file for match in matches for file in _images_at(match)]
        if not found:
            raise UserError(f"{place} holds no images." if place.exists() else f"{place} does not exist.")
        # Pictures that an earlier command drew are not inputs.
        found = [file for file in found if not is_within(file.path, out.path)]
        if not found:
            raise UserError(f"--out {out} holds the inputs, which the pictures could overwrite. Give another folder.")
        files += found
    return list(dict.fromkeys(files))


def _images_at(place: Location) -> list[Location]:
    return [place] if place.is_file() else [place / path for path in Listing(place).images]


def _picture_files(files: list[Location], out: Location) -> dict[Location, Location]:
    """Below `out` as the inputs are below their common folder, so that namesakes stay apart."""
    common = posixpath.commonpath([f"/{file.parent.path.lstrip('/')}" for file in files])
    pictures: dict[Location, Location] = {}
    taken: set[Location] = set()
    for file in files:
        folder = out / posixpath.relpath(f"/{file.parent.path.lstrip('/')}", common)
        name = stem_of(file.name)
        while folder / f"{name}.jpg" in taken:  # a.png beside a.jpg
            name += "_"
        pictures[file] = folder / f"{name}.jpg"
        taken.add(pictures[file])
    return pictures


def _require_nothing_overwritten(pictures: dict[Location, Location], out: Location) -> None:
    if out.exists() and (clash := next((file for file in pictures.values() if file.exists()), None)):
        raise UserError(f"{clash} is not from `predict`, and would be overwritten. Give another --out.")


def _decoded(files: Iterable[Location], unreadable: list[Location]) -> Iterator[tuple[Location, np.ndarray]]:
    for file in files:
        try:
            yield file, images.Picture.open(file.read_bytes(), str(file)).pixels()
        except (images.UnreadableImage, OSError):
            unreadable.append(file)
