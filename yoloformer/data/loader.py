"""One worker's share of each training step, as tensors."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from yoloformer.config import Config
from yoloformer.data.augment import Sample, augment
from yoloformer.data.dataset import CachedSplit, Dataset
from yoloformer.data.sampler import Sampler, Stream, generator
from yoloformer.devices import keep_freed_memory
from yoloformer.model.assignment import Targets
from yoloformer.model.backbone import STRIDES
from yoloformer.model.regularizers import Noise, draw_channel_masks, draw_drop_mask, draw_shake

DEFAULT_MOSAIC_CHANCE = 0.5


class Chunk(NamedTuple):
    """The input of one forward pass."""

    images: Tensor
    targets: Targets
    noise: Noise

    def to(self, device: torch.device) -> "Chunk":
        targets = Targets(*(tensor.to(device, non_blocking=True) for tensor in self.targets))
        return Chunk(self.images.to(device, non_blocking=True), targets, self.noise.to(device))


def mosaic_chance(config: Config, dataset: Dataset) -> float:
    if config.augment.mosaic is not None:
        return config.augment.mosaic
    return DEFAULT_MOSAIC_CHANCE if dataset.size("mosaic") and config.augment.allows_mosaics else 0.0


def share_of(count: int, rank: int, workers: int) -> slice:
    """One worker's part of `count` things. Parts differ in size by at most one."""
    return slice(count * rank // workers, count * (rank + 1) // workers)


@dataclass(frozen=True)
class TrainingChunks(torch.utils.data.Dataset[Chunk]):
    """Indexed by step * chunks per step + chunk. It keeps no state, so any step can be made by any process."""

    config: Config
    plain: CachedSplit
    mosaics: CachedSplit
    sampler: Sampler
    total_steps: int
    shaken_blocks: int
    share: slice

    @classmethod
    def of(
        cls, config: Config, dataset: Dataset, total_steps: int, blocks: int, rank: int = 0, workers: int = 1
    ) -> "TrainingChunks":
        chance = mosaic_chance(config, dataset)
        plain, mosaics = dataset.cached("train", "mosaic" if chance else "train")
        mosaics_until = round(total_steps * (1 - config.augment.plain_finish))
        sampler = Sampler(config.seed, config.batch_size, len(plain), len(mosaics), chance, mosaics_until)
        return cls(config, plain, mosaics, sampler, total_steps, blocks, share_of(config.chunk_size, rank, workers))

    @property
    def chunks_per_step(self) -> int:
        return self.config.batch_size // self.config.chunk_size

    def __getitem__(self, index: int) -> Chunk:
        config = self.config
        step, chunk = divmod(index, self.chunks_per_step)
        places = range(chunk * config.chunk_size, (chunk + 1) * config.chunk_size)[self.share]
        chosen, samples = self.sampler(step), []
        for place in places:
            is_mosaic, row = chosen[place]
            rows = self.mosaics if is_mosaic else self.plain
            samples.append(augment(rows[row], config.augment, config.image_size, config.seed, step, place))
        images = torch.from_numpy(np.stack([sample.image for sample in samples]))
        return Chunk(images, _targets(samples), self._noise(step, chunk).rows(self.share))

    def steps(self, first: int, loaders: int, pinned: bool) -> Iterator[list[Chunk]]:
        """Each step's chunks, from step `first` to the end of the run."""
        indexes = range(first * self.chunks_per_step, self.total_steps * self.chunks_per_step)
        loader = DataLoader(
            self, batch_size=None, sampler=indexes, num_workers=loaders, pin_memory=pinned, worker_init_fn=_start_loader
        )
        return map(list, zip(*[iter(loader)] * self.chunks_per_step, strict=True))

    def _noise(self, step: int, chunk: int) -> Noise:
        """For the whole chunk, so that it does not depend on how the chunk is shared out."""
        config, regularizer, noise = self.config, self.config.regularizer, Noise()
        if regularizer.shake_shake:
            rng = generator(config.seed, Stream.SHAKE, step, chunk)
            noise = noise._replace(shake=draw_shake(rng, config.chunk_size, self.shaken_blocks))
        if regularizer.dropblock:
            rng = generator(config.seed, Stream.DROP, step, chunk)
            keep = 1 - (1 - regularizer.dropblock_keep) * step / max(1, self.total_steps - 1)
            masks = (draw_drop_mask(rng, config.chunk_size, config.image_size // stride, keep) for stride in STRIDES)
            noise = noise._replace(drop=tuple(masks))
        if regularizer.feature_dropout and config.model.backbone:
            rng = generator(config.seed, Stream.CHANNELS, step, chunk)
            noise = noise._replace(channels=draw_channel_masks(rng, config.chunk_size, regularizer.feature_dropout))
        return noise


def _targets(samples: list[Sample]) -> Targets:
    def joined(boxes: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        owners = np.repeat(np.arange(len(boxes)), [len(part) for part in boxes])
        return torch.from_numpy(np.concatenate(boxes).astype(np.float32)), torch.from_numpy(owners)

    boxes, owners = joined([sample.boxes for sample in samples])
    labels = torch.from_numpy(np.concatenate([sample.labels for sample in samples]))
    return Targets(boxes, labels, owners, *joined([sample.ignored_regions for sample in samples]))


def _start_loader(number: int) -> None:
    cv2.setNumThreads(0)
    keep_freed_memory()
    # Ctrl-C reaches the whole process group, and the loop still needs batches until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
