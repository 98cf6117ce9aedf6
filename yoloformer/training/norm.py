"""Batch norm in training: putting another kind in its place, and updating its running statistics once a step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from yoloformer.support.torch_internals import foreach_copy_


class AdoptedBatchNorm(nn.BatchNorm2d):
    """Takes over the parameters and buffers of `norm`, under the same names, and differs from it only in training."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum)
        for name, tensor in (*norm.named_parameters(), *norm.named_buffers()):
            setattr(self, name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x) if self.training else self.normalize_by_running_statistics(x)

    def normalize(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def normalize_by_running_statistics(self, x: Tensor) -> Tensor:
        return super().forward(x)


def replace_norms(network: nn.Module, replacement: Callable[[nn.BatchNorm2d], nn.Module]) -> None:
    """All but those with fixed statistics."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d) and child.training:
                parent.add_module(name, replacement(child))


class RunningStatistics:
    """Gives the norms' running statistics one update a step, from the mean over its micro-batches.

    A norm's update is linear in its batch's statistics. So every pass starts from the values before the step, and the
    weighted mean of the values after each pass, on all workers, is the update that the mean would have made.
    """

    def __init__(self, network: nn.Module) -> None:
        norms = [m for m in network.modules() if m.training and getattr(m, "track_running_stats", False)]
        self._buffers = [norm.get_buffer(name) for norm in norms for name in ("running_mean", "running_var")]
        self._sizes = [len(buffer) for buffer in self._buffers]
        self.size = sum(self._sizes)
        self._before = self._buffers[0].new_zeros(self.size)

    def begin_step(self) -> None:
        torch.cat(self._buffers, out=self._before)

    def add_pass(self, total: Tensor, weight: float) -> None:
        total.add_(torch.cat(self._buffers), alpha=weight)

    def undo_pass(self) -> None:
        """Only after the backward pass, which autograd would otherwise refuse."""
        self._load(self._before)

    def end_step(self, total: Tensor, finite: Tensor) -> None:
        self._load(torch.where(finite, total, self._before))

    def _load(self, values: Tensor) -> None:
        foreach_copy_(self._buffers, values.split(self._sizes))
