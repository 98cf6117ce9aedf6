"""One timed and scored training run of either side, on the same images, size and cores."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from PIL import Image

from benchmarks import peer
from benchmarks.common import medians_in_turns, python, sample, scores, yoloformer
from yoloformer.dataset.reader import Dataset


@dataclass(frozen=True)
class Result:
    name: str
    epochs: int
    seconds: float
    voc: float
    """Area mAP50 on the test split."""
    coco: float
    parameters: int
    latency: float
    """Seconds from a square image's pixels to its detections, in PyTorch."""

    def __str__(self) -> str:
        return (
            f"{self.name:17} {self.epochs:3} epochs {self.seconds:6.0f} s  mAP50 {self.voc:.3f}  "
            f"mAP50:95 {self.coco:.3f}  {self.parameters / 1e6:.2f} M parameters  {1000 * self.latency:.1f} ms"
        )


@dataclass(frozen=True)
class Contest:
    """A finished run leaves its result in `folder`, and is not repeated."""

    source: str
    image_size: int
    folder: Path

    @cached_property
    def dataset(self) -> Dataset:
        yoloformer("prepare", sample(self.source), "--out", self.folder / "data", "--mosaics", 0, "--replace")
        return Dataset.open(self.folder / "data")

    @cached_property
    def peer_data(self) -> Path:
        return peer.write_splits(self.dataset, self.folder / "yolo")

    @cached_property
    def photo(self) -> Path:
        """Square, so that neither side gains from less padding."""
        first = min((self.peer_data.parent / "test/images").iterdir())
        Image.open(first).resize((self.image_size, self.image_size)).save(self.folder / "photo.png")
        return self.folder / "photo.png"

    def peer(self, interpreter: str, model: str, settings: str, epochs: int) -> Result:
        def measure(folder: Path) -> dict[str, Any]:
            shared = {"data": self.peer_data, "imgsz": self.image_size}
            seconds = peer.train(interpreter, folder, model=model, epochs=epochs, **shared, **peer.SETTINGS[settings])
            peer.call(interpreter, folder, "detect", photo=self.photo, **shared)
            files = peer.test_detections(folder, self.dataset.manifest.classes)
            scored = [scores(self.dataset.location, "--detections", file) for file in files]
            best = {"voc": max(one.voc for one in scored), "coco": max(one.coco for one in scored)}
            return {"seconds": seconds, **best, **json.loads((folder / "model.json").read_text())}

        return self._once(f"{model} {settings}", epochs, measure)

    def ours(self, recipe: str, epochs: int) -> Result:
        """From the source's files to the weights in one command, with nothing cached or compiled before."""

        def measure(folder: Path) -> dict[str, Any]:
            shutil.rmtree(folder, ignore_errors=True)
            flags = ("--recipe", recipe, "--epochs", epochs, "--image-size", self.image_size)
            empty = {"YOLOFORMER_CACHE": f"{folder}/shards", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/kernels"}
            with patch.dict(os.environ, empty):
                seconds = yoloformer("train", sample(self.source), "--out", folder / "run", *flags).seconds
            model = json.loads(python("-m", __name__, folder / "run", self.photo).output)
            return {"seconds": seconds, **scores(self.dataset.location, "--model", folder / "run")._asdict(), **model}

        return self._once(recipe, epochs, measure)

    def _once(self, name: str, epochs: int, measure: Callable[[Path], dict[str, Any]]) -> Result:
        folder = self.folder / f"{name.replace(' ', '-')}-{epochs}"
        if not (file := folder / "measured.json").exists():
            file.write_text(json.dumps(asdict(Result(name, epochs, **measure(folder)))))
        result = Result(**json.loads(file.read_text()))
        print(f"{self.source}: {result}", flush=True)
        return result


def size_and_latency(model: str, photo: str) -> dict[str, float]:
    """As `peer_train.detect` measures them, in a process of its own."""
    import numpy as np

    from yoloformer import Detector

    detector = Detector.load(model, "cpu")
    pixels = np.array(Image.open(photo))
    seconds = medians_in_turns({"latency": lambda _: detector(pixels)}, 60, warm_up=0)
    parameters = sum(parameter.numel() for parameter in detector.backend.network.parameters())
    return {"parameters": parameters, **seconds}


if __name__ == "__main__":
    print(json.dumps(size_and_latency(*sys.argv[1:])))
