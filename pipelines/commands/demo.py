"""`yoloformer demo`: the main job from end to end, with no download."""

import argparse

import numpy as np

from pipelines import demo_data
from pipelines.api.prepare import prepare
from pipelines.api.train import train
from yoloformer.dataset.reader import Dataset
from yoloformer.support import drawing, images
from yoloformer.support.outputs import require_writable
from yoloformer.support.storage import Location
from yoloformer.support.terminal import say, short, suggest

IMAGE_SIZE = 128
EPOCHS = 10
PICTURES = 6
COLUMNS = 3
STARTED = ".demo"
DRAWN = ".drawn"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", default="demo", metavar="DIR", help="where everything goes [demo]")


def run(arguments: argparse.Namespace) -> None:
    out = Location.of(arguments.out)
    require_writable(out, "demo", (out / STARTED).exists)
    from pipelines import cluster  # Ray takes a second to import, which `--help` should not

    say("1/4  Drawing a VOC set of three classes, and a COCO set of four")
    sources = _draw_sources(out)
    with cluster.connected():
        say("2/4  Merging them")
        classes = demo_data.VOC_SHAPES
        dataset = prepare(sources, out=out / "dataset", classes=classes, image_size=IMAGE_SIZE, engine="ray")
        say(*dataset.summary())
        say("\n3/4  Training YOLO-Former from random weights with Ray Train")
        trained = train(
            dataset,
            out=out / "run",
            recipe="scratch",
            image_size=IMAGE_SIZE,
            epochs=EPOCHS,
            engine="ray",
            compile=False,
        )
    say(*trained.summary())
    say("\n4/4  Detecting in held-out pictures")
    _save_detections(dataset, trained.location, out / "detections.jpg")
    say(f"Saved {short(out / 'detections.jpg')}")
    suggest("eval", dataset.location, "--model", trained.location)


def _draw_sources(out: Location) -> list[Location]:
    voc = out / "shapes-voc"
    coco = out / "shapes-coco"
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
    drawn = [detections.draw() for detections in Detector.load(model)(pictures)]
    file.write_bytes(images.encode_jpeg(np.asarray(drawing.contact_sheet(drawn, COLUMNS))))
