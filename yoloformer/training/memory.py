"""How many images a worker can hold at once, and so how a step is dealt to the workers."""

import copy
import math
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from yoloformer.config import ResolvedConfig
from yoloformer.loading.loader import PREFETCHED
from yoloformer.loading.shares import Share, deal
from yoloformer.model.network import YoloFormer
from yoloformer.support.errors import UserError
from yoloformer.training.distributed import ProcessGroup

PROBE_IMAGES = 2
PROBE_SIZE = 64
PEAK_OVER_KEPT = 1.15  # backward holds a layer's gradients beside what forward kept
COPIES_OF_PREDICTIONS = 4  # in the loss
COPIES_OF_WEIGHTS = 8  # with the EMA, the gradient, the optimizer's state, and a checkpoint or a fast path's proof
JOINED_SHARE_OF_MEMORY = 0.5
MAX_JOINED_PIXELS = 128 * 416**2  # more gains nothing, and cuDNN refuses tensors of 2**31 values
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Footprint:
    """In bytes, of training in eager PyTorch."""

    fixed: int
    per_image: int

    @classmethod
    def of(cls, network: YoloFormer, config: ResolvedConfig, dtype: torch.dtype) -> "Footprint":
        """Counts what autograd keeps of two tiny images, on a CPU in float32, and scales that up."""
        network = copy.deepcopy(network)
        network.backbone.freeze(config.optimizer.frozen_stride)
        weights = {tensor.untyped_storage().data_ptr(): tensor.numel() for tensor in network.state_dict().values()}
        kept: dict[int, int] = {}

        def keep(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights and tensor.ndim > 1:
                width = dtype.itemsize if tensor.is_floating_point() else tensor.itemsize
                kept[storage.data_ptr()] = storage.nbytes() // tensor.itemsize * width
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            predictions = network(torch.zeros(PROBE_IMAGES, PROBE_SIZE, PROBE_SIZE, 3, dtype=torch.uint8))
        probed = PEAK_OVER_KEPT * sum(kept.values()) + COPIES_OF_PREDICTIONS * sum(part.nbytes for part in predictions)
        return cls(
            fixed=COPIES_OF_WEIGHTS * sum(weights.values()) * max(dtype.itemsize, torch.float32.itemsize),
            per_image=round(probed / PROBE_IMAGES * (config.image_size / PROBE_SIZE) ** 2),
        )

    def of_images(self, images: int) -> int:
        return self.fixed + images * self.per_image

    def max_images(self, memory: float) -> int:
        return max(0, int(memory - self.fixed) // self.per_image)


def device_memory(device: torch.device) -> int:
    """In bytes: what is to be had of a GPU's, or all of the machine's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else "max"
    total = psutil.virtual_memory().total
    return total if limit == "max" else min(total, int(limit))


def fitting_shares(footprint: Footprint, config: ResolvedConfig, group: ProcessGroup, is_new: bool) -> list[Share]:
    """Every worker's share, by the worker with the least memory. Refuses a micro-batch that cannot fit."""
    place = socket.gethostname(), str(group.device)
    memory = min(group.all_gather(device_memory(group.device) // group.all_gather(place).count(place)))
    # A GPU waits for the host to launch a small pass's kernels. A CPU is quicker when a pass stays in its caches.
    joined = min(footprint.max_images(JOINED_SHARE_OF_MEMORY * memory), MAX_JOINED_PIXELS // config.image_size**2)
    if group.device.type == "cpu":
        joined = 0
    max_images = footprint.max_images(memory)
    if max_images and (shares := deal(config, group.world_size, max_images, joined)):
        return shares
    images = math.ceil(config.norm_batch / group.world_size)
    raise UserError(
        f"A worker would hold {images} images of {config.image_size} px at once, which take about "
        f"{footprint.of_images(images) / 1e9:,.1f} GB, and has {memory / 1e9:,.1f} GB on {group.device}. "
        + way_to_fit(config, group.world_size, max_images, is_new)
    )


def way_to_fit(config: ResolvedConfig, world_size: int, max_images: int, is_new: bool) -> str:
    """Advice for a run whose workers can each hold `max_images`. One that has begun cannot change its settings."""
    ways = []
    if is_new:
        for size in range(config.norm_batch - 1, 1, -1):
            sharers = max(1, world_size * size // config.batch_size)
            if config.batch_size % size == 0 and size <= sharers * max_images:
                ways.append(f"set --norm-batch {size}, which keeps the batch size")
                break
    if max_images:
        ways.append(f"use --workers {math.ceil(config.norm_batch / max_images)} or more, each with that much memory")
    advice = ", or ".join(ways) or ("lower --image-size or --model.size" if is_new else "use a device with more memory")
    return f"{advice[0].upper()}{advice[1:]}."


def loaders_in_shared_memory(wanted: int, share: Share, config: ResolvedConfig, group: ProcessGroup) -> int:
    """Loader processes hand over their batches through /dev/shm, of which Docker gives a container only 64 MB."""
    neighbours = group.all_gather(socket.gethostname()).count(socket.gethostname())
    if not SHARED_MEMORY.exists():
        return wanted
    batch = share.images_per_pass * config.image_size**2 * 3
    # Half is left for Ray and NCCL. Besides those that wait, the worker holds a step's batches.
    batches = shutil.disk_usage(SHARED_MEMORY).free // 2 // neighbours // batch - share.passes
    return max(0, min(wanted, batches // PREFETCHED))
