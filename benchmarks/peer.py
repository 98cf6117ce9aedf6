"""Giving a prepared dataset to Ultralytics, training it, and reading its detections back."""

import json
import os
import shutil
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tests.files import write
from yoloformer.dataset.reader import Dataset
from yoloformer.dataset.schema import Row
from yoloformer.support.cores import available_cores

MODELS = ("yolo11n", "yolo26n")
SETTINGS: dict[str, dict[str, Any]] = {
    "short": {"nbs": 16, "warmup_epochs": 1, "cache": "ram", "deterministic": False},
    "defaults": {},
}


def write_yolo(row: Row, folder: Path, name: str) -> None:
    low, high = np.hsplit(row.box_array / ([row.width, row.height] * 2), 2)
    lines = np.column_stack([row.labels, (low + high) / 2, high - low]).tolist()
    write(folder / f"images/{name}.jpg", row.image)
    write(folder / f"labels/{name}.txt", "\n".join(" ".join(map(str, line)) for line in lines))


def write_splits(dataset: Dataset, folder: Path) -> Path:
    """The same images, boxes and splits as a YOLO folder. Returns its data.yaml."""
    splits = ("train", "val", "test")
    for split in splits:
        for row in dataset.rows(split):
            write_yolo(row, folder / split, f"_{row.name}")  # or it would read a name of digits as a number
    description = {"path": str(folder), "names": dataset.manifest.classes} | {s: f"{s}/images" for s in splits}
    return write(folder / "data.yaml", json.dumps(description))


def call(python: str, folder: Path, action: str, **settings: object) -> float:
    """Runs `peer_train.py` on all cores, and returns the seconds it took."""
    environment = {
        "OMP_NUM_THREADS": str(available_cores()),
        "YOLO_OFFLINE": "true",
        "YOLO_CONFIG_DIR": str(folder.parent),
    }
    command = [python, Path(__file__).with_name("peer_train.py"), action, json.dumps(settings, default=str)]
    with (folder / f"{action}.log").open("w") as log:
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log, check=True)
        return time.perf_counter() - start


def train(python: str, folder: Path, **settings: object) -> float:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return call(python, folder, "train", **settings)


def test_detections(folder: Path, classes: list[str]) -> list[Path]:
    """A detections.jsonl for each set of results that `detect` left."""
    files = []
    for results in sorted(folder.glob("test-*/predictions.json")):
        by_image = defaultdict(list)
        for found in json.loads(results.read_text()):
            (x, y, width, height) = found["bbox"]
            label = classes[found["category_id"] - 1]
            box = [x, y, x + width, y + height]
            by_image[found["file_name"].removeprefix("_")].append({"label": label, "score": found["score"], "box": box})
        lines = (json.dumps({"image": image, "detections": found}) for image, found in by_image.items())
        files.append(write(results.with_name("detections.jsonl"), "\n".join(lines)))
    return files
