"""VOC scoring of 5,000 images with 100 detections each."""

import statistics
import time

import numpy as np

from benchmarks.common import machine
from yoloformer.dataset.classes import VOC_CLASSES
from yoloformer.evaluation import voc
from yoloformer.evaluation.ground_truth import GroundTruth
from yoloformer.inference.detections import Detections
from yoloformer.support.boxes import area

IMAGES = 5000
DETECTIONS = 100


def simulated_image(rng: np.random.Generator) -> tuple[GroundTruth, Detections]:
    """One to six objects, and detections scattered around them."""
    corners = rng.uniform(0, 300, (rng.integers(1, 7), 2))
    boxes = np.hstack([corners, corners + rng.uniform(60, 200, corners.shape)])
    labels = rng.integers(20, size=len(corners))
    truth = GroundTruth(boxes, labels, rng.random(len(boxes)) < 0.15, np.zeros(len(boxes), bool), area(boxes))
    near = rng.integers(len(boxes), size=DETECTIONS)
    found_labels = np.where(rng.random(DETECTIONS) < 0.3, labels[near], rng.integers(20, size=DETECTIONS))
    found_boxes = boxes[near] + rng.uniform(-25, 25, (DETECTIONS, 4))
    return truth, Detections(found_boxes, rng.random(DETECTIONS), found_labels, VOC_CLASSES, 500, 500)


def main() -> None:
    rng = np.random.default_rng(0)
    seconds = []
    images = [simulated_image(rng) for _ in range(IMAGES)]
    for _ in range(5):
        start = time.perf_counter()
        scores = voc.score_matches([voc.match(*image) for image in images], VOC_CLASSES)
        seconds.append(time.perf_counter() - start)
    print(f"{machine()}\n{statistics.median(seconds):.2f} s for mAP50 {scores.voc:.4f}")


if __name__ == "__main__":
    main()
