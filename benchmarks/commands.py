"""Seconds for each command and for the Python API, on a small input and a large one. The model is `finetune`'s."""

from functools import partial
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import medians_in_turns, python, sample, workspace, yoloformer
from tests.files import write
from yoloformer.inference.video import writing_video
from yoloformer.support import images
from yoloformer.support.storage import Location

SOURCES = {"small": "cones-yolo", "large": "voc2007-256"}
PHOTOS = {"small": (1, (640, 480)), "large": (40, (4032, 3024))}
VIDEOS = {"small": (25, (640, 360)), "large": (250, (1920, 1080))}


def pictures(count: int, size: tuple[int, int]) -> list[np.ndarray]:
    files = sorted(sample("coco-sample").rglob("*.jpg"))
    return [cv2.resize(images.decode_stored(file.read_bytes()), size) for file in islice(cycle(files), count)]


def time_commands(folder: Path, scale: str) -> None:
    data = folder / "data"
    run = folder / "run"
    photos = folder / "photos"
    video = folder / "clip.mp4"
    for number, pixels in enumerate(pictures(*PHOTOS[scale])):
        write(photos / f"{number}.jpg", images.encode_jpeg(pixels))
    frames, size = VIDEOS[scale]
    with writing_video(Location.of(video), 25, *size) as add:
        for pixels in pictures(frames // 25, size):
            for shift in range(25):
                add(np.roll(pixels, 4 * shift, 1))
    brief = ("--image-size", 256, "--minutes", 0.5) if scale == "large" else ("--image-size", 256, "--epochs", 1)
    commands = {
        "--help": ("--help",),
        "prepare": ("prepare", sample(SOURCES[scale]), "--out", data),
        "inspect": ("inspect", data),
        "inspect --out": ("inspect", data, "--out", folder / "report"),
        f"train {brief[2]} {brief[3]}": ("train", data, "--out", run, *brief),
        "eval": ("eval", data, "--model", run),
        "eval --out": ("eval", data, "--model", run, "--out", folder / "eval"),
        "predict, photos": ("predict", run, photos, "--out", folder / "drawn"),
        "predict, photos, --no-pictures": ("predict", run, photos, "--out", folder / "found", "--no-pictures"),
        "predict, video": ("predict", run, video, "--out", folder / "drawn"),
    }
    if scale == "small":
        commands["export"] = ("export", run, "--format", "onnx", "--out", folder / "model.onnx")
    for name, arguments in commands.items():
        print(f"{scale:5} {name:32} {yoloformer(*arguments).seconds:6.2f} s", flush=True)


def time_api(folder: Path, scale: str) -> None:
    from yoloformer import Detector

    loading = python("-c", "import sys, yoloformer; yoloformer.Detector.load(sys.argv[1])", folder / "run").seconds
    print(f"{scale:5} {'import and Detector.load':32} {loading:6.2f} s")
    detector = Detector.load(folder / "run")
    file = folder / "photos/0.jpg"
    forms = {"detector(path)": file, "detector(array)": images.decode_stored(file.read_bytes())}
    calls = {name: partial(lambda image, _: detector(image), image) for name, image in forms.items()}
    for name, seconds in medians_in_turns(calls, 15).items():
        print(f"{scale:5} {name:32} {1000 * seconds:6.1f} ms")


def main() -> None:
    with workspace() as folder:
        for scale in SOURCES:
            time_commands(folder / scale, scale)
            time_api(folder / scale, scale)


if __name__ == "__main__":
    main()
