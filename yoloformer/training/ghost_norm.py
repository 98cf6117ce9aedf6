"""Ghost batch norm (Hoffer et al., 2017): several micro-batches in one pass, each with its own statistics."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from yoloformer.training.norm import AdoptedBatchNorm


class GhostBatchNorm(AdoptedBatchNorm):
    """Equals stock batch norm on each of `micro_batches` equal, consecutive parts of its input.

    The parts are laid side by side as channels, so one call of the stock kernel serves any number of them. The
    running statistics take one update, from the mean over the parts.
    """

    def __init__(self, norm: nn.BatchNorm2d, micro_batches: int) -> None:
        super().__init__(norm)
        self.micro_batches = micro_batches

    def normalize(self, x: Tensor) -> Tensor:
        parts = self.micro_batches
        pixels = x.permute(0, 2, 3, 1).unflatten(0, (parts, -1))  # (parts, images, height, width, channels)
        wide = pixels.movedim(0, 3).flatten(3).permute(0, 3, 1, 2)  # (images, parts * channels, height, width)
        mean = self.running_mean.repeat(parts)
        var = self.running_var.repeat(parts)
        weight = self.weight.repeat(parts)
        bias = self.bias.repeat(parts)
        wide = functional.batch_norm(wide, mean, var, weight, bias, True, self.momentum, self.eps)
        with torch.no_grad():
            self.running_mean.copy_(mean.view(parts, -1).mean(0))
            self.running_var.copy_(var.view(parts, -1).mean(0))
        pixels = wide.permute(0, 2, 3, 1).unflatten(3, (parts, -1)).movedim(3, 0)
        return pixels.flatten(0, 1).permute(0, 3, 1, 2)
