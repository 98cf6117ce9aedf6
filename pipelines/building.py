"""Building a dataset in this machine's processes or on Ray Data."""

import multiprocessing
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, TypeVar

import cv2

from pipelines.placement import on_a_cluster
from yoloformer.dataset.build import STAGING, build_dataset
from yoloformer.dataset.manifest import Manifest
from yoloformer.dataset.survey import Survey
from yoloformer.support.cores import available_cores
from yoloformer.support.processes import helper_context
from yoloformer.support.storage import Location
from yoloformer.support.terminal import progress_bar, say

T = TypeVar("T")
Runner = Callable[[Sequence[Callable[[], Any]]], Iterable[Any]]

IMAGES_WORTH_RAY = 100_000


def build(surveyed: Survey, out: Location, engine: str) -> Manifest:
    if engine == "ray" or (engine == "auto" and (on_a_cluster() or surveyed.images >= IMAGES_WORTH_RAY)):
        return _on_ray(surveyed, out)
    with ProcessPoolExecutor(available_cores(), helper_context(), _start_helper) as pool:
        runner: Runner = partial(pool.map, operator.call)
        return build_dataset(surveyed, out, partial(_with_progress, runner))


def _start_helper() -> None:
    cv2.setNumThreads(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports a Ctrl-C, once
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _on_ray(surveyed: Survey, out: Location) -> Manifest:
    from pipelines import cluster, ray_data

    say(f"Preparing {surveyed.images:,} images with Ray Data.")
    with cluster.connected(), ray_data.quiet_ray_data():
        probe = out / STAGING / "probe"
        probe.write_bytes(b"")
        cluster.require_visible([*(source.root for source in surveyed.sources), probe], cluster.working_nodes())
        return build_dataset(surveyed, out, partial(_with_progress, ray_data.on_ray_data))


def _with_progress(runner: Runner, title: str, tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
    results = runner(tasks)
    with progress_bar(title, len(tasks), results) as bar:
        for done, result in enumerate(bar, 1):
            if bar.disable and len(tasks) >= 100 and done % (len(tasks) // 5) == 0:
                say(f"{title}: {done / len(tasks):.0%}")
            yield result
