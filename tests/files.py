"""Writing small sources, and reading datasets back."""

import io
import json
import zlib
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

SHAPES = ("circle", "square", "triangle")
WIDTH = 80
HEIGHT = 60
CAT = ("cat", (11, 21, 40, 50))
CAT_BOX = [10, 20, 40, 50]
TINY = ("--recipe", "scratch", "--image-size", 64, "--batch-size", 6, "--mlflow", "false", "--device", "cpu")


def picture(seed, width=WIDTH, height=HEIGHT):
    """Smooth, and unlike that of any other seed."""
    blotches = np.random.default_rng(zlib.crc32(str(seed).encode())).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_image(path):
    return write(path, encoded(picture(path)))


def bndbox(box):
    corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    return "<bndbox>" + "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners) + "</bndbox>"


def voc_xml(objects, size=(WIDTH, HEIGHT), extra=""):
    """Each object is a name, a box, and any more XML."""
    size_xml = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    items = "".join(f"<object>{''.join(more)}<name>{escape(n)}</name>{bndbox(b)}</object>" for n, b, *more in objects)
    return f"<annotation>{extra}{size_xml}{items}</annotation>"


def write_voc(folder, stem, objects=(CAT,), image=None, suffix=".jpg", **options):
    file = folder / "JPEGImages" / f"{stem}{suffix}"
    write(file, image or encoded(picture(file)))
    return write(folder / "Annotations" / f"{stem}.xml", voc_xml(objects, **options))


def write_lists(folder, **lists):
    for name, stems in lists.items():
        write(folder / "ImageSets/Main" / f"{name}.txt", "".join(f"{stem}\n" for stem in stems))


def write_coco(folder, split, images, categories=None):
    """`images` maps each file name to its annotations. Ids count from 0."""
    document = {
        "images": [{"id": i, "file_name": name, "width": WIDTH, "height": HEIGHT} for i, name in enumerate(images)],
        "annotations": [
            {"id": 0, "image_id": i, "category_id": 1, "bbox": [10, 20, 30, 30], **annotation}
            for i, annotations in enumerate(images.values())
            for annotation in annotations
        ],
        "categories": [{"id": i, "name": name} for i, name in (categories or {1: "cat"}).items()],
    }
    for name in images:
        write_image(folder / split / name.replace("\\", "/"))
    return write(folder / "annotations" / f"instances_{split}.json", json.dumps(document))


def edit_json(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def contents(dataset, split="train"):
    """Each image's stem, with the class and rounded box of each object."""
    classes = dataset.manifest.classes
    return {
        row.name: [
            (classes[label], np.round(box, 4).tolist()) for label, box in zip(row.labels, row.boxes, strict=True)
        ]
        for row in dataset.labels(split)
    }


def counted(dataset):
    return {cause: finding.count for cause, finding in dataset.manifest.findings.items()}


def sizes(dataset):
    return [dataset.size(split) for split in ("train", "val", "test")]
