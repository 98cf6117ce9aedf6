"""Run by `loader.py` in the peer's own environment. Answers a number of images with the seconds they take."""

import sys
import time

import cv2
import torch
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset


def main() -> None:
    images, size, classes, batch = sys.argv[1], *map(int, sys.argv[2:])
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    data = {"names": dict(enumerate(map(str, range(classes)))), "nc": classes, "channels": 3}
    dataset = build_yolo_dataset(get_cfg(overrides={"imgsz": size}), images, batch, data, mode="train")
    order = torch.randperm(len(dataset)).tolist() * 100
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line) // batch):
            dataset.collate_fn([dataset[order.pop()] for _ in range(batch)])
        print(f"seconds {time.perf_counter() - start}", flush=True)


if __name__ == "__main__":
    main()
