"""Shake-shake, DropBlock and dropout. Their noise is an input of the network, so a step can be repeated or split."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

DROP_BLOCK_SIDE = 3
MASKED_CHANNELS = 1024  # the loader does not know a map's width, so a wider one repeats its mask


class Noise(NamedTuple):
    shake: Tensor | None = None
    """(images, blocks, 2, 3): the second branch's weight, forward and backward, in each of a block's gates."""
    drop: tuple[Tensor, ...] = ()
    """One (images, 1, height, width) multiplier per head."""
    channels: Tensor | None = None
    """(images, 3, MASKED_CHANNELS): multipliers for the channels of a timm backbone's maps."""

    def of_images(self, images: slice) -> "Noise":
        return self._each(lambda part: part[images])

    @staticmethod
    def joined(parts: "list[Noise]") -> "Noise":
        """The images of all `parts`, which hold the same kinds of noise."""

        def join(tensors: tuple[Tensor, ...]) -> Tensor | None:
            return None if tensors[0] is None else torch.cat(tensors)

        shakes, drops, channels = zip(*parts, strict=True)
        return Noise(join(shakes), tuple(map(torch.cat, zip(*drops, strict=True))), join(channels))

    def to(self, device: torch.device) -> "Noise":
        return self._each(lambda part: part.to(device, non_blocking=True))

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Noise":
        shake = None if self.shake is None else change(self.shake)
        channels = None if self.channels is None else change(self.channels)
        return Noise(shake, tuple(map(change, self.drop)), channels)


def draw_shake(rng: np.random.Generator, images: int, blocks: int) -> Tensor:
    return torch.from_numpy(rng.random((images, blocks, 2, 3), dtype=np.float32))


def draw_drop_mask(rng: np.random.Generator, images: int, side: int, keep: float) -> Tensor:
    """DropBlock (Ghiasi et al., 2018): an (images, 1, side, side) multiplier that keeps about `keep` of a map.

    It zeroes square blocks, in all channels, and scales the rest up so that each image keeps its mean.
    """
    block_rate = 1 - keep ** (1 / DROP_BLOCK_SIDE**2)
    margin = DROP_BLOCK_SIDE - 1  # blocks may hang over the edge, so that every cell is equally likely to go
    seeds = torch.from_numpy(rng.random((images, 1, side + margin, side + margin)) < block_rate).float()
    kept = 1 - functional.max_pool2d(seeds, DROP_BLOCK_SIDE, stride=1)
    return kept / kept.mean((2, 3), keepdim=True).clamp(min=1 / side**2)


def draw_channel_masks(rng: np.random.Generator, images: int, rate: float) -> Tensor:
    """The finest map is left whole: it is narrow, and small objects need all of it."""
    masks = torch.from_numpy(rng.random((images, 3, MASKED_CHANNELS)) >= rate) / (1 - rate)
    masks[:, 0] = 1
    return masks


def drop_channels(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x
    return x * mask[:, torch.arange(x.shape[1], device=x.device) % MASKED_CHANNELS, None, None].to(x.dtype)


def shake(second: Tensor, third: Tensor, weights: Tensor) -> Tensor:
    """Shake-shake (Gastaldi, 2017): mixes two branches by one random weight, and their gradients by another.

    `weights` is (images, 2, gates): forward, then backward.
    """
    per_channel = weights.to(second.dtype).repeat_interleave(second.shape[1] // weights.shape[2], dim=2)
    forward, backward = per_channel[..., None, None].unbind(1)
    difference = second - third
    return third + backward * difference + (forward - backward) * difference.detach()
