"""`yoloformer demo`: the main job from end to end, with no download."""

import argparse

import numpy as np

from pipelines import demo_data
from pipelines.commands.train import show_outcome
from pipelines.prepare import prepare
from pipelines.train import train
from yoloformer import drawing, images
from yoloformer.config import Placement
from yoloformer.data.dataset import Dataset
from yoloformer.data.manifest import PrepareOptions
from yoloformer.errors import ExitCode, UserError
from yoloformer.inspection.summary import show_summary
from yoloformer.recipes import load_config
from yoloformer.storage import Location, require_lasting
from yoloformer.terminal import say, short, suggest

IMAGE_SIZE, EPOCHS = 128, 10
PICTURES, COLUMNS = 6, 3
STARTED, DRAWN = ".demo", ".drawn"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", default="demo", metavar="DIR", help="where everything goes [demo]")


def run(arguments: argparse.Namespace) -> int:
    out = Location.of(arguments.out)
    require_lasting(out, "--out")
    if out.is_file() or (out.entries() and not (out / STARTED).exists()):
        raise UserError(f"--out {out} is not empty, and is not from an earlier demo. Give a new folder.")
    from pipelines import cluster  # Ray takes a second to import, which `--help` should not

    say("1/4  Drawing a VOC set of three classes, and a COCO set of four")
    sources = _draw_sources(out)
    with cluster.connected():
        say("2/4  Merging them")
        options = PrepareOptions(classes=",".join(demo_data.VOC_SHAPES), image_size=IMAGE_SIZE)
        dataset = prepare(sources, out / "dataset", options, engine="ray")
        show_summary(dataset.manifest, with_classes=False)
        say("\n3/4  Training YOLO-Former from random weights with Ray Train")
        config = load_config("scratch", {"image_size": IMAGE_SIZE, "epochs": EPOCHS})
        result = train(dataset, out / "run", config, Placement(engine="ray", compile=False))
    if code := show_outcome(result, out / "run"):
        return code
    say("\n4/4  Detecting in held-out pictures")
    _save_detections(dataset, out / "run", out / "detections.jpg")
    say(f"Saved {short(out / 'detections.jpg')}")
    suggest("eval", dataset.location, "--model", out / "run")
    return ExitCode.OK


def _draw_sources(out: Location) -> list[Location]:
    voc, coco = out / "shapes-voc", out / "shapes-coco"
    if not (out / DRAWN).exists():
        (out / STARTED).write_bytes(b"")
        rng = np.random.default_rng(0)
        demo_data.write_voc(voc, rng)
        demo_data.write_coco(coco, rng)
        (out / DRAWN).write_bytes(b"")
    return [voc, coco]


def _save_detections(dataset: Dataset, model: Location, file: Location) -> None:
    from yoloformer.inference.detector import Detector

    pictures = [images.decode_stored(row.image) for row in list(dataset.rows("test"))[:PICTURES]]
    drawn = [found.draw() for found in Detector.load(model)(pictures)]
    file.write_bytes(images.encode_jpeg(np.asarray(drawing.contact_sheet(drawn, COLUMNS))))
