"""Timing each arm's network here and now, so that all meet the same machine."""

import time
from statistics import median

import numpy as np

from tune.report.collect import ReportArm
from yoloformer.inference.detector import Detector

MIN_CALLS = 3
MIN_SECONDS = 0.3


def milliseconds_per_image(arms: list[ReportArm], device: str) -> dict[str, float]:
    """At batch 1, with pre- and post-processing. Arms that differ only in their training share a timing."""
    timings: dict[object, float] = {}
    for arm in arms:
        if (network := (arm.config.model, arm.config.image_size)) not in timings:
            timings[network] = _time(Detector.load(next(iter(arm.runs.values())).run.location, device))
    return {arm.name: timings[arm.config.model, arm.config.image_size] for arm in arms}


def _time(detector: Detector) -> float:
    blank = np.zeros((detector.image_size, detector.image_size, 3), np.uint8)
    seconds = list[float]()
    while len(seconds) <= MIN_CALLS or sum(seconds[1:]) < MIN_SECONDS:
        start = time.perf_counter()
        detector(blank)
        seconds.append(time.perf_counter() - start)
    return 1000 * median(seconds[1:])
