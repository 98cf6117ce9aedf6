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
from yoloformer.cores import available_cores
from yoloformer.data.build import STAGING, build_dataset, existing_dataset
from yoloformer.data.dataset import Dataset
from yoloformer.data.manifest import PrepareOptions
from yoloformer.data.survey import Survey, survey
from yoloformer.storage import Location, require_lasting
from yoloformer.terminal import console, progress_bar, say, short

T = TypeVar("T")
Runner = Callable[[Sequence[Callable[[], Any]]], Iterable[Any]]

IMAGES_WORTH_RAY = 100_000


def prepare(
    sources: Sequence[Location],
    out: Location,
    options: PrepareOptions,
    train_only: Sequence[Location] = (),
    replace: bool = False,
    engine: str = "auto",
) -> Dataset:
    """Does nothing if `out` already holds this dataset."""
    require_lasting(out, "--out")
    found = survey(sources, train_only, options)
    if manifest := existing_dataset(found, out, replace):
        dataset = Dataset(out, manifest)
        dataset.check_shards()
        say(f"{short(out)} is already prepared from these sources.")
        return dataset
    if engine == "ray" or (engine == "auto" and (on_a_cluster() or found.images >= IMAGES_WORTH_RAY)):
        return _on_ray(found, out)
    with ProcessPoolExecutor(available_cores(), initializer=_start_helper) as pool:
        runner: Runner = partial(pool.map, operator.call)
        return Dataset(out, build_dataset(found, out, partial(_with_progress, runner)))


def _start_helper() -> None:
    cv2.setNumThreads(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports a Ctrl-C, once
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _on_ray(found: Survey, out: Location) -> Dataset:
    from pipelines import cluster, ray_data

    say(f"Preparing {found.images:,} images with Ray Data.")
    with cluster.connected():
        probe = out / STAGING / "probe"
        probe.write_bytes(b"")
        cluster.require_visible([*(source.root for source in found.sources), probe], cluster.working_nodes())
        return Dataset(out, build_dataset(found, out, partial(_with_progress, ray_data.on_ray_data)))


def _with_progress(runner: Runner, title: str, tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
    results = runner(tasks)
    with progress_bar() as bar:
        for done, result in enumerate(bar.track(results, len(tasks), description=title), 1):
            if not console.is_terminal and len(tasks) >= 100 and done % (len(tasks) // 5) == 0:
                say(f"{title}: {done / len(tasks):.0%}")
            yield result
