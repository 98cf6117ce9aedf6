"""Two small drawn datasets with overlapping classes: one laid out as VOC, the other as COCO."""

import json
import math
from dataclasses import dataclass

import cv2
import numpy as np
from lxml import etree
from lxml.builder import E

from yoloformer.support.images import encode_jpeg
from yoloformer.support.storage import Location

VOC_SHAPES = ("circle", "square", "triangle")
COCO_SHAPES = ("Circle", "Square", "Triangle", "Star")  # spelled in another way, and with one class more
VOC_SPLITS = {"trainval": 260, "test": 60}
COCO_SPLITS = {"train": 240}
OUTLINES = {  # radius at each of evenly spaced angles, and the first angle
    "circle": ([1.0] * 48, 0.0),
    "square": ([1.2] * 4, math.pi / 4),
    "triangle": ([1.2] * 3, -math.pi / 2),
    "star": ([1.2, 0.5] * 5, -math.pi / 2),
}


@dataclass(frozen=True)
class Scene:
    jpeg: bytes
    width: int
    height: int
    objects: list[tuple[str, tuple[int, int, int, int]]]


def draw_scene(shapes: tuple[str, ...], rng: np.random.Generator) -> Scene:
    width = int(rng.integers(256, 321))
    height = int(rng.integers(208, 257))
    blotches = rng.integers(20, 110, (5, 6, 3), np.uint8)
    canvas = cv2.resize(blotches, (width, height), interpolation=cv2.INTER_CUBIC)
    objects = []
    for cell in rng.permutation(4)[: rng.integers(2, 5)]:  # one shape to a quarter, so that none hides another
        name = shapes[rng.integers(len(shapes))]
        radius = rng.uniform(22, 42)
        radii, first_angle = OUTLINES[name.lower()]
        angles = first_angle + np.arange(len(radii)) * 2 * math.pi / len(radii)
        quarter = np.array([width, height]) / 2
        centre = quarter * (cell % 2, cell // 2) + rng.uniform(1.2 * radius, quarter - 1.2 * radius)
        points = centre + radius * np.array(radii)[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        corners = points.astype(np.int32)
        cv2.fillPoly(canvas, [corners], rng.integers(130, 256, 3).tolist(), cv2.LINE_AA)
        x, y, box_width, box_height = cv2.boundingRect(corners)
        objects.append((name, (x, y, x + box_width, y + box_height)))
    return Scene(encode_jpeg(canvas), width, height, objects)


def write_voc(folder: Location, rng: np.random.Generator) -> None:
    for split, count in VOC_SPLITS.items():
        names = [f"{split}{number:04d}" for number in range(count)]
        (folder / f"ImageSets/Main/{split}.txt").write_bytes("\n".join(names).encode())
        for name in names:
            scene = draw_scene(VOC_SHAPES, rng)
            annotation = E.annotation(E.size(E.width(str(scene.width)), E.height(str(scene.height))))
            for shape, (x0, y0, x1, y1) in scene.objects:
                box = E.bndbox(E.xmin(str(x0 + 1)), E.ymin(str(y0 + 1)), E.xmax(str(x1)), E.ymax(str(y1)))
                annotation.append(E.object(E.name(shape), box))
            (folder / f"JPEGImages/{name}.jpg").write_bytes(scene.jpeg)
            (folder / f"Annotations/{name}.xml").write_bytes(etree.tostring(annotation))


def write_coco(folder: Location, rng: np.random.Generator) -> None:
    categories = [{"id": number, "name": name} for number, name in enumerate(COCO_SHAPES, 1)]
    for split, count in COCO_SPLITS.items():
        images: list[dict[str, object]] = []
        annotations: list[dict[str, object]] = []
        for number in range(count):
            scene = draw_scene(COCO_SHAPES, rng)
            (folder / f"{split}/{number:04d}.jpg").write_bytes(scene.jpeg)
            images.append(
                {"id": number, "file_name": f"{number:04d}.jpg", "width": scene.width, "height": scene.height}
            )
            for shape, (x0, y0, x1, y1) in scene.objects:
                category = COCO_SHAPES.index(shape) + 1
                box = [x0, y0, x1 - x0, y1 - y0]
                annotations.append({"id": len(annotations), "image_id": number, "category_id": category, "bbox": box})
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / f"annotations/instances_{split}.json").write_bytes(json.dumps(document).encode())
