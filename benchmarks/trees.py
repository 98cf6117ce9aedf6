"""Generated sources with the real layouts and sizes of VOC and COCO, made of composites of the sample images."""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import sample
from tests.files import voc_xml, write, write_lists
from yoloformer.dataset.classes import VOC_CLASSES
from yoloformer.support.images import encode_jpeg

WIDTH = 500
HEIGHT = 375
QUALITY = 90  # gives about the file size of the VOC samples


@cache
def _photos() -> list[np.ndarray]:
    return [cv2.resize(cv2.imread(str(file)), (WIDTH, HEIGHT)) for file in sorted(sample("voc-sample").rglob("*.jpg"))]


def composite(rng: np.random.Generator) -> np.ndarray:
    """Nine random crops of full-size photos, so that no two composites are near copies."""
    canvas = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    width = WIDTH // 3 + 1
    height = HEIGHT // 3
    for top in (0, height, 2 * height):
        for left in (0, width, WIDTH - width):
            photo, x, y = _photos()[rng.integers(len(_photos()))], *rng.integers([WIDTH - width, HEIGHT - height])
            canvas[top : top + height, left : left + width] = photo[y : y + height, x : x + width, ::-1]
    return canvas


def _write_image(folder: Path, number: int) -> None:
    rng = np.random.default_rng(number)
    write(folder / f"JPEGImages/{number:06d}.jpg", encode_jpeg(composite(rng), QUALITY))
    corners = rng.integers(1, [300, 200], (rng.integers(1, 6), 2))
    boxes = np.hstack([corners, corners + rng.integers(20, 170, corners.shape)]).tolist()
    extra = "<pose>Left</pose><truncated>0</truncated><difficult>0</difficult>"
    objects = [(VOC_CLASSES[rng.integers(20)], box, extra) for box in boxes]
    write(folder / f"Annotations/{number:06d}.xml", voc_xml(objects, (WIDTH, HEIGHT)))


def write_vocdevkit(root: Path) -> None:
    """VOC2007 and VOC2012, with the sizes of their lists. VOC2012 also has 5,585 images that no main list names."""
    first = 0
    for year, train, val, test, unlisted in (("VOC2007", 2501, 2510, 4952, 0), ("VOC2012", 5717, 5823, 0, 5585)):
        numbers = range(first, first := first + train + val + test + unlisted)
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(_write_image, root / year), numbers, chunksize=256))
        stems = [f"{number:06d}" for number in numbers]
        write_lists(root / year, train=stems[:train], val=stems[train : train + val], trainval=stems[: train + val])
        if test:
            write_lists(root / year, test=stems[train + val :])


def link_subset(root: Path, images: int, out: Path) -> Path:
    """A source of `root`'s first images, as hard links."""
    for kind, pattern in (("JPEGImages", "*.jpg"), ("Annotations", "*.xml")):
        (out / kind).mkdir(parents=True)
        for file in sorted(root.rglob(pattern))[:images]:
            (out / kind / file.name).hardlink_to(file)
    return out


def write_coco_annotations(root: Path, images: int = 118_000, boxes: int = 860_000) -> Path:
    """The samples' real annotations, polygons included, repeated under new ids. The image files are empty."""
    real = json.loads(sample("coco-sample/annotations/instances_train2017.json").read_text())
    (root / "train2017").mkdir(parents=True)
    entries = [real["images"][n % len(real["images"])] | {"id": n, "file_name": f"{n:012d}.jpg"} for n in range(images)]
    for entry in entries:
        (root / "train2017" / entry["file_name"]).touch()
    annotations = [
        real["annotations"][n % len(real["annotations"])] | {"id": n, "image_id": n * 7919 % images}
        for n in range(boxes)
    ]
    document = {"images": entries, "annotations": annotations, "categories": real["categories"]}
    return write(root / "annotations/instances_train2017.json", json.dumps(document))
