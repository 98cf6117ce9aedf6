"""The ops and collectives of one step, counted; and from them an estimate, not a measurement, of scaling on H100s.

A real step runs on the CPU among imaginary workers, at two tiny sizes. Each op's bytes and FLOPs are extended to full
size, and the ops are then played on a model of a host, a GPU and a network that work at the same time.
"""

from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks.common import sample, workspace, yoloformer
from tests.counting import Counter, Op
from tests.trainers import ALONE, TOTAL_STEPS, imaginary_workers, sized, trainer_and_batches
from yoloformer.dataset.reader import Dataset
from yoloformer.recipes import load_config
from yoloformer.training import muon
from yoloformer.training.defaults import resolve
from yoloformer.training.distributed import ProcessGroup
from yoloformer.training.sync_norm import SyncBatchNorm

GPUS = (8, 16, 32, 64)
GPUS_PER_NODE = 8
TRAINING_IMAGES = 140_000
TRACED_SIZE = 64
TRACED_IMAGES = (2, 4)
# Assumed: what an H100 sustains in bfloat16, its shortest kernel, and the host's time to launch one from Python.
FLOPS = 400e12
BYTES_PER_SECOND = 2.5e12
KERNEL_SECONDS = 2e-6
LAUNCH_SECONDS = 8e-6
# Assumed: an all-reduce's latency and bus bandwidth inside a node, its latency across nodes, and how much of its time
# it takes from the kernels that it overlaps.
NODE_LATENCY = 20e-6
NODE_BANDWIDTH = 200e9
NETWORK_LATENCY = 60e-6
INTERFERENCE = 0.1


class Scenario(NamedTuple):
    name: str
    speed: float
    """Of the forward and backward passes, against eager's. A quicker step hides less of the all-reduce."""
    bandwidth: float
    """Of an all-reduce across nodes."""


SCENARIOS = [
    Scenario("eager, 200 Gb/s a node", 1, 25e9),
    Scenario("2x quicker, 200 Gb/s", 2, 25e9),
    Scenario("2x quicker, 800 Gb/s", 2, 100e9),
]
RUNS = [("finetune", "nano"), *(("scratch", size) for size in ("nano", "small", "medium", "paper")), ("paper", "paper")]


def as_compiled(norm: SyncBatchNorm, x: Tensor) -> Tensor:
    """A shared norm whose small ops are fused away: the plain kernel, and an all-reduce each way."""

    def exchange(_: object = None) -> None:
        norm.group.all_reduce(torch.zeros(2, norm.num_features))

    exchange()
    x.register_hook(exchange)
    return nn.BatchNorm2d.forward(norm, x)


@patch.object(SyncBatchNorm, "normalize", as_compiled)
def traced(dataset: Dataset, recipe: str, size: str, group: ProcessGroup, images: int) -> list[Op]:
    """A step in which this worker has `images`."""
    whole = {} if recipe == "paper" else {"norm_batch": images}
    settings = {"model.size": size, "image_size": TRACED_SIZE, "batch_size": images * group.world_size, **whole}
    trainer, batches = trainer_and_batches(dataset, recipe, group, "bfloat16", **settings)
    batch = batches[0]
    orthogonalized = muon.orthogonalized
    # Muon's products are counted on tensors without values, since a CPU would take minutes over them.
    with patch.object(muon, "orthogonalized", lambda m: (orthogonalized(m.new_empty(m.shape, device="meta")), m)[1]):
        if group.is_distributed:
            trainer.step([batch], 50, TOTAL_STEPS)  # DDP sorts its buckets
        with Counter() as counter:
            trainer.step([batch], 50, TOTAL_STEPS)
    return counter.ops


def extended(traces: list[list[Op]], images: float, image_size: int) -> list[Op]:
    reach = (images * (image_size / TRACED_SIZE) ** 2 - TRACED_IMAGES[0]) / (TRACED_IMAGES[1] - TRACED_IMAGES[0])
    ops = []
    for small, large in zip(*traces, strict=True):
        assert small.name == large.name
        size, flops = (low + max(0, high - low) * reach for low, high in zip(small[-2:], large[-2:], strict=True))
        ops.append(small._replace(bytes=size, flops=flops))
    return ops


def kernel_seconds(op: Op) -> float:
    return max(op.launches * KERNEL_SECONDS, op.flops / FLOPS, op.bytes / BYTES_PER_SECOND)


def step_seconds(ops: list[Op], gpus: int, scenario: Scenario) -> float:
    """The second of two steps in a row, since the host runs ahead into the next one."""
    in_node = gpus <= GPUS_PER_NODE
    latency, bandwidth = (NODE_LATENCY, NODE_BANDWIDTH) if in_node else (NETWORK_LATENCY, scenario.bandwidth)
    optimizer = next(place for place, op in enumerate(ops) if op.name == "_foreach_norm")  # it needs every gradient
    host = device = network = 0.0
    ends = []
    for _ in range(2):
        for place, op in enumerate(ops):
            speed = scenario.speed if place < optimizer else 1
            host += op.launches * LAUNCH_SECONDS / speed
            device = max(device, host, network if place == optimizer else 0)
            if op.kind != "collective":
                device += kernel_seconds(op) / speed
                continue
            seconds = latency + 2 * (gpus - 1) / gpus * op.bytes / bandwidth
            if op.is_async:
                network = max(network, device) + seconds
                device += INTERFERENCE * seconds
            else:
                device += seconds
        ends.append(device)
    return ends[1] - ends[0]


def launches(ops: list[Op]) -> int:
    return sum(op.launches for op in ops)


def main() -> None:
    with workspace() as folder:
        yoloformer("prepare", sample("voc-sample"), "--out", folder / "data")
        dataset = Dataset.open(folder / "data")
        for name, joined in (("one by one", 0), ("joined", 16)):
            trainer, batches = trainer_and_batches(
                dataset, precision="bfloat16", batch_size=16, norm_batch=2, joined_images=joined
            )
            step = [batches[number] for number in range(trainer.share.passes)]
            with Counter() as counter:
                trainer.step(step, 50, TOTAL_STEPS)
            print(f"scratch, nano, eight micro-batches {name}: {launches(counter.ops):,} ops")
        for recipe, size in RUNS:
            alone = [traced(dataset, recipe, size, ALONE, images) for images in TRACED_IMAGES]
            with imaginary_workers(GPUS[-1]) as group:
                among = [traced(dataset, recipe, size, group, images) for images in TRACED_IMAGES]
            collectives = [op for op in among[0] if op.kind == "collective"]
            print(
                f"\n{recipe}, {size}: {launches(alone[0]):,} ops alone, and {launches(among[0]):,} among others "
                f"({launches(among[0]) / launches(alone[0]):.3f}x), with {len(collectives)} all-reduces of "
                f"{sum(op.bytes for op in collectives) / 1e6:.0f} MB"
            )
            config = load_config(recipe, {"model.size": size})
            per_gpu = {n: resolve(config, sized(dataset, TRAINING_IMAGES), n).batch_size / n for n in GPUS}
            ops = extended(alone, per_gpu[GPUS[0]], config.image_size)  # one GPU, as loaded as each of the fewest
            busy = sum(map(kernel_seconds, ops)) / step_seconds(ops, 1, SCENARIOS[0])
            print(f"  estimate: in eager, one GPU is busy for {busy:.0%} of the time")
            for scenario in SCENARIOS:
                cells = []
                rate = per_gpu[GPUS[0]] / step_seconds(ops, 1, scenario)
                for gpus, images in per_gpu.items():
                    seconds = step_seconds(extended(among, images, config.image_size), gpus, scenario)
                    cells.append(f"{gpus}: {images / seconds / rate:.0%}")
                print(f"  estimate, {scenario.name:24} {rate:5.0f} images/s on one GPU; on", *cells, flush=True)


if __name__ == "__main__":
    main()
