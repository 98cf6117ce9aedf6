"""Run by `peer.py` in the peer's own environment, in the folder of one run: `train SETTINGS` and `detect SETTINGS`."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import cv2
import torch
from ultralytics import YOLO
from ultralytics.utils import torch_utils

# Its own default first. A lower one often scores higher at an IoU of 0.5, and the peer gets the better score.
NMS_IOUS = (0.7, 0.5)


def detect(data: str, imgsz: int, photo: str) -> None:
    """Writes the test split's detections at each NMS setting, and the model's size and latency."""
    for iou in NMS_IOUS:
        where = {"project": Path.cwd(), "name": f"test-{iou}", "exist_ok": True}
        YOLO("train/weights/best.pt").val(
            data=data, split="test", imgsz=imgsz, iou=iou, device="cpu", save_json=True, plots=False, **where
        )
    model = YOLO("train/weights/best.pt")
    pixels = cv2.imread(photo)
    seconds = []
    for _ in range(60):
        start = time.perf_counter()
        model.predict(pixels, imgsz=imgsz, device="cpu", verbose=False)
        seconds.append(time.perf_counter() - start)
    parameters = sum(parameter.numel() for parameter in model.model.fuse().parameters())
    Path("model.json").write_text(json.dumps({"parameters": parameters, "latency": statistics.median(seconds)}))


def train(model: str, **settings: object) -> None:
    YOLO(f"{model}.yaml").train(pretrained=False, device="cpu", plots=False, project=Path.cwd(), **settings)


if __name__ == "__main__":
    torch_utils.NUM_THREADS = int(os.environ["OMP_NUM_THREADS"])  # by itself it leaves one core idle
    {"train": train, "detect": detect}[sys.argv[1]](**json.loads(sys.argv[2]))
    assert torch.get_num_threads() == torch_utils.NUM_THREADS
