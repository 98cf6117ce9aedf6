"""The collectives of one step at `paper` size, counted; and from them an estimate, not a measurement, of scaling."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from yoloformer.data.classes import VOC_CLASSES
from yoloformer.data.loader import Chunk
from yoloformer.model.anchors import darknet_anchors
from yoloformer.model.assignment import Targets
from yoloformer.model.attention import VARIANTS
from yoloformer.model.network import Blueprint, YoloFormer
from yoloformer.model.regularizers import Noise
from yoloformer.recipes import load_config
from yoloformer.training.team import Team
from yoloformer.training.trainer import Trainer

# Assumed: what a GPU sustains, a small all-reduce in one node of eight and across nodes, and a large one's bandwidth.
FLOPS, GPUS_PER_NODE = 60e12, 8
LATENCY, BYTES_PER_SECOND = {True: 20e-6, False: 60e-6}, {True: 200e9, False: 25e9}
GPUS = (8, 16, 32, 64)


@dataclass(frozen=True)
class CountingTeam(Team):
    sizes: list[int] = field(default_factory=list)

    def sum(self, tensor: Tensor) -> Tensor:
        self.sizes.append(tensor.nbytes)
        return tensor


def main() -> None:
    print("variant  all-reduces  of norms, MB  of gradients, MB  estimated efficiency on", *GPUS, "GPUs")
    for attention in ("none", *VARIANTS):
        config = load_config("paper", {"model.attention": attention})
        size, team = config.image_size, CountingTeam(torch.device("cpu"), 1, size=2)
        blueprint = Blueprint(
            model=config.model, classes=VOC_CLASSES, anchors=darknet_anchors(size).tolist(), image_size=size
        )
        index = torch.zeros(1, dtype=torch.long)
        targets = Targets(torch.tensor([[8.0, 8, 40, 40]]), index, index, torch.zeros(0, 4), index[:0])
        images = torch.randint(0, 256, (2, 64, 64, 3), dtype=torch.uint8)  # no collective depends on the size
        Trainer(blueprint, config, team, "float32").step([Chunk(images, targets, Noise())], 0, 1)
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            YoloFormer(blueprint)(torch.zeros(1, size, size, 3, dtype=torch.uint8))
        efficiencies = []
        for gpus in GPUS:
            compute, one_node = 3 * counter.get_total_flops() * config.batch_size / gpus / FLOPS, gpus <= GPUS_PER_NODE
            moving = 2 * (gpus - 1) / gpus * sum(team.sizes) / BYTES_PER_SECOND[one_node]
            efficiencies.append(f"{compute / (compute + len(team.sizes) * LATENCY[one_node] + moving):.0%}")
        *small, gradients = team.sizes
        print(f"{attention:7}  {len(team.sizes):11}  {sum(small) / 1e6:12.2f}  {gradients / 1e6:16.0f} ", *efficiencies)


if __name__ == "__main__":
    main()
