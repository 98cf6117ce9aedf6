"""The speed and memory of `prepare`, on generated trees of VOC's and COCO's real sizes. Needs 12 GB of disk."""

import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2

from benchmarks import trees
from benchmarks.common import python, sample, workspace, yoloformer
from yoloformer.dataset.reader import Dataset
from yoloformer.support.cores import available_cores

SMALL = 2_000
LARGE = 20_000
READ_ANNOTATIONS = """
import sys
from yoloformer.dataset.manifest import PrepareOptions
from yoloformer.dataset.survey import survey
from yoloformer.support.storage import Location
(source,) = survey([Location.of(sys.argv[1])], [], PrepareOptions()).sources
print(f"{source.images:,} images, {source.names.total():,} boxes", end="")
"""


def _decode(file: Path) -> None:
    cv2.imread(str(file))


def seconds_to_decode(source: Path) -> float:
    files = sorted(source.rglob("*.jpg"))
    start = time.perf_counter()
    with ProcessPoolExecutor(available_cores(), initializer=cv2.setNumThreads, initargs=(0,)) as pool:
        list(pool.map(_decode, files, chunksize=128))
    return time.perf_counter() - start


def voc_counts(devkit: Path, out: Path) -> None:
    yoloformer("prepare", devkit, "--out", out, "--val-fraction", 0, "--mosaics", 0)
    dataset = Dataset.open(out)
    counts = {cause: finding.count for cause, finding in dataset.manifest.findings.items()}
    print(f"VOC2007 + VOC2012: train {dataset.size('train'):,}, test {dataset.size('test'):,}, {counts}", flush=True)
    shutil.rmtree(out)


def rates(devkit: Path, folder: Path) -> None:
    for images in (SMALL, LARGE):
        source = trees.link_subset(devkit, images, folder / f"source{images}")
        out = folder / f"dataset{images}"
        os.sync()  # or the writing of earlier files would be timed too
        decoding = seconds_to_decode(source)
        plain = yoloformer("prepare", source, "--out", out, "--mosaics", 0)
        size = sum(file.stat().st_size for file in source.rglob("*.jpg")) / images / 1000
        print(
            f"{images:,} images of {size:.0f} kB: decode {decoding:.1f} s, prepare {plain.seconds:.1f} s "
            f"({decoding / plain.seconds:.0%} of the decoding rate), driver {plain.megabytes:.0f} MB",
            flush=True,
        )
        shutil.rmtree(out)
        os.sync()
        extra = yoloformer("prepare", source, "--out", out).seconds - plain.seconds
        print(
            f"  mosaics of 512 px: {Dataset.open(out).size('mosaic') / extra / available_cores():.0f} a second per core"
        )
        # Tiny inputs, so that the data is as large a part of the worker's memory as it can be.
        flags = ("--recipe", "scratch", "--image-size", 64, "--batch-size", 128, "--epochs", 1, "--mlflow", "false")
        training = yoloformer("train", out, "--out", folder / f"run{images}", *flags, "--compile", "false")
        print(f"  one epoch: {training.seconds:.0f} s, training worker {training.megabytes:.0f} MB", flush=True)


def main() -> None:
    with workspace() as folder:
        small = yoloformer("prepare", sample("bccd"), "--out", folder / "bccd", "--mosaics", 0)
        print(f"bccd without mosaics: {small.seconds:.1f} s", flush=True)
        file = trees.write_coco_annotations(folder / "coco")
        read = python("-c", READ_ANNOTATIONS, folder / "coco")
        size = file.stat().st_size / 1e6
        print(f"COCO JSON of {size:.0f} MB, {read.output}: {read.seconds:.1f} s, {read.megabytes:.0f} MB", flush=True)
        trees.write_vocdevkit(folder / "VOCdevkit")
        voc_counts(folder / "VOCdevkit", folder / "voc")
        rates(folder / "VOCdevkit", folder)


if __name__ == "__main__":
    main()
