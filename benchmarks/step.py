"""A training step of `nano` `sh` on the real loader, against the same network typed out box by box."""

from unittest.mock import patch

import cv2
import torch
from torch import nn

from benchmarks.common import medians_in_turns, sample, show_speeds, workspace, yoloformer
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


def box_by_box_trainer(blueprint: Blueprint, config: Config, team: Team, precision: str, stock: bool = True) -> Trainer:
    def build(blueprint: Blueprint) -> YoloFormer:
        network = box_by_box(YoloFormer(blueprint))
        return with_stock_layers(network) if stock else network

    with patch("yoloformer.training.trainer.YoloFormer", build):
        return Trainer(blueprint, config, team, precision)


def main() -> None:
    cv2.setNumThreads(0)
    keep_freed_memory()
    with workspace() as folder:
        yoloformer("prepare", sample("bccd"), "--out", folder / "data")
        dataset, config = Dataset.open(folder / "data"), Config(image_size=320)
        team = Team(torch.device("cpu"), available_cores())
        precision = quickest_precision(team.device)
        print(f"batch {config.batch_size} at {config.image_size} px, {precision}")
        settings = (first_checkpoint(config, dataset)[0].blueprint, config, team, precision)
        trainers = {
            "box by box, stock layers": box_by_box_trainer(*settings),
            "box by box, our layers, compiled": box_by_box_trainer(*settings, stock=False),
            "fused, not compiled": Trainer(*settings),
            "fused, compiled (the default)": Trainer(*settings),
        }
        for name, trainer in trainers.items():
            if ", compiled" in name:
                trainer.compile()
        chunks = TrainingChunks.of(config, dataset, 1000, blocks=0)
        steps = {name: lambda step, t=t: t.step([chunks[step]], step, 1000) for name, t in trainers.items()}
        show_speeds(medians_in_turns(steps, STEPS, WARM_UP))


if __name__ == "__main__":
    main()
