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

from yoloformer.config import ResolvedConfig
from yoloformer.dataset.reader import Dataset
from yoloformer.loading.augment import Sample, augment
from yoloformer.loading.cache import CachedSplit, cached_splits
from yoloformer.loading.sampler import Sampler, Stream, generator
from yoloformer.loading.shares import Share
from yoloformer.model.heads.base import Targets
from yoloformer.model.regularizers import Noise, draw_channel_masks, draw_drop_mask, draw_shake
from yoloformer.model.spec import BackboneSpec
from yoloformer.support.allocator import keep_freed_memory
from yoloformer.support.processes import helper_context

PREFETCHED = 2  # batches for each loader process


class Batch(NamedTuple):
    """The input of one forward pass: whole micro-batches, one after another, or one worker's images of a shared one."""

    images: Tensor
    targets: Targets
    noise: Noise

    def to(self, device: torch.device) -> "Batch":
        targets = Targets(*(tensor.to(device, non_blocking=True) for tensor in self.targets))
        return Batch(self.images.to(device, non_blocking=True), targets, self.noise.to(device))


@dataclass(frozen=True)
class TrainingBatches(torch.utils.data.Dataset[Batch]):
    """Indexed by step * passes per step + pass. It keeps no state, so any step can be made by any process."""

    config: ResolvedConfig
    plain: CachedSplit
    mosaics: CachedSplit
    sampler: Sampler
    total_steps: int
    backbone: BackboneSpec
    """It says what shapes the regularizers' noise must have."""
    share: Share

    @classmethod
    def of(
        cls, config: ResolvedConfig, dataset: Dataset, total_steps: int, backbone: BackboneSpec, share: Share
    ) -> "TrainingBatches":
        chance = config.augment.mosaic
        plain, mosaics = cached_splits(dataset, "train", "mosaic" if chance else "train")
        mosaics_until = round(total_steps * (1 - config.augment.plain_finish))
        sampler = Sampler(config.seed, config.batch_size, len(plain), len(mosaics), chance, mosaics_until)
        return cls(config, plain, mosaics, sampler, total_steps, backbone, share)

    def __getitem__(self, index: int) -> Batch:
        config = self.config
        share = self.share
        step, number = divmod(index, share.passes)
        micro_batches = share.micro_batches[number * share.per_pass : (number + 1) * share.per_pass]
        chosen = self.sampler(step)
        samples = []
        for micro_batch in micro_batches:
            for place in range(micro_batch * config.norm_batch, (micro_batch + 1) * config.norm_batch)[share.images]:
                is_mosaic, row = chosen[place]
                rows = self.mosaics if is_mosaic else self.plain
                samples.append(augment(rows[row], config.augment, config.image_size, config.seed, step, place))
        images = torch.from_numpy(np.stack([sample.image for sample in samples]))
        noise = Noise.joined([self._noise(step, micro_batch).of_images(share.images) for micro_batch in micro_batches])
        return Batch(images, _targets(samples), noise)

    def steps(self, first: int, loaders: int, pinned: bool) -> Iterator[list[Batch]]:
        """Each step's batches, from step `first` to the end of the run."""
        passes = self.share.passes
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=range(first * passes, self.total_steps * passes),
            num_workers=loaders,
            multiprocessing_context=helper_context() if loaders else None,
            pin_memory=pinned,
            worker_init_fn=_start_loader,
            prefetch_factor=PREFETCHED if loaders else None,
        )
        batches = iter(loader)
        return ([next(batches) for _ in range(passes)] for _ in range(first, self.total_steps))

    def _noise(self, step: int, micro_batch: int) -> Noise:
        """For the whole micro-batch, so that it does not depend on how that is shared out."""
        config = self.config
        regularizer = self.config.regularizer
        noise = Noise()
        if regularizer.shake_shake:
            rng = generator(config.seed, Stream.SHAKE, step, micro_batch)
            noise = noise._replace(shake=draw_shake(rng, config.norm_batch, self.backbone.block_count))
        if regularizer.dropblock:
            rng = generator(config.seed, Stream.DROP, step, micro_batch)
            keep = 1 - (1 - regularizer.dropblock_keep) * step / max(1, self.total_steps - 1)
            sides = [config.image_size // stride for stride in self.backbone.strides]
            masks = [draw_drop_mask(rng, config.norm_batch, side, keep) for side in sides]
            noise = noise._replace(drop=tuple(masks))
        if regularizer.feature_dropout and config.model.backbone:
            rng = generator(config.seed, Stream.CHANNELS, step, micro_batch)
            noise = noise._replace(channels=draw_channel_masks(rng, config.norm_batch, regularizer.feature_dropout))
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
