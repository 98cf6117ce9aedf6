"""A training step of `nano` `sh` on the real loader, against the same network typed out box by box."""

import statistics
import time
from unittest.mock import patch

import cv2
import torch
from torch import nn

from benchmarks.common import sample, workspace, yoloformer
from tests.box_by_box import box_by_box
from yoloformer.config import Config
from yoloformer.cores import available_cores
from yoloformer.data.dataset import Dataset
from yoloformer.data.loader import TrainingChunks
from yoloformer.devices import keep_freed_memory
from yoloformer.model.mish import Mish
from yoloformer.model.network import Blueprint, YoloFormer
from yoloformer.training.planning import quickest_precision
from yoloformer.training.start import first_checkpoint
from yoloformer.training.team import Team
from yoloformer.training.trainer import Trainer

WARM_UP, STEPS = 2, 14


def with_stock_layers(network: YoloFormer) -> YoloFormer:
    """As it would be typed from the paper: separate gates, and PyTorch's own norm and Mish."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Mish):
                parent.add_module(name, nn.Mish())
    return network


def trainers(blueprint: Blueprint, config: Config) -> dict[str, Trainer]:
    team = Team(torch.device("cpu"), available_cores())
    precision = quickest_precision(config, team.device)
    print(f"batch {config.batch_size} at {config.image_size} px, {precision}")
    builders = {
        "box by box, stock layers": lambda b: with_stock_layers(box_by_box(YoloFormer(b))),
        "box by box, our layers, compiled": lambda b: box_by_box(YoloFormer(b)),
        "fused, not compiled": YoloFormer,
        "fused, compiled (the default)": YoloFormer,
    }
    built = {}
    for name, builder in builders.items():
        with patch("yoloformer.training.trainer.YoloFormer", builder):
            built[name] = Trainer(blueprint, config, team, precision)
        if ", compiled" in name:
            built[name].compile()
    return built


def main() -> None:
    cv2.setNumThreads(0)
    keep_freed_memory()
    with workspace() as folder:
        yoloformer("prepare", sample("bccd"), "--out", folder / "data")
        dataset, config = Dataset.open(folder / "data"), Config(image_size=320)
        contenders = trainers(first_checkpoint(config, dataset)[0].blueprint, config)
        chunks = TrainingChunks.of(config, dataset, 1000, blocks=0)
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for step in range(WARM_UP + STEPS):  # in turns, so that all meet the same machine
            for name, trainer in contenders.items():
                start = time.perf_counter()
                trainer.step([chunks[step]], step, 1000)
                seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(values[WARM_UP:]) for name, values in seconds.items()}
    for name, median in medians.items():
        print(f"{name:34} {median * 1000:5.0f} ms  {next(iter(medians.values())) / median:.2f}x")


if __name__ == "__main__":
    main()
