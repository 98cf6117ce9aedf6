"""The exponential moving average (EMA) of the weights, which is what is scored and saved."""

import copy

import torch
from torch import Tensor, nn

from yoloformer.model.network import YoloFormer
from yoloformer.support.torch_internals import foreach_add_, foreach_copy_, foreach_mul_, foreach_sub

MAX_WINDOW = 10_000  # steps


class EMA:
    """Averages the parameters and running statistics of `network` over about `share` of the run (Polyak averaging).

    Each update is that of timm's `ModelEmaV3` at a decay of 1 - 1/window. timm's cannot skip a step on the device, so
    the host would have to wait to learn whether the step was finite.
    """

    def __init__(self, network: YoloFormer, share: float) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self.share = share
        self.live = _floats(network)
        self.averaged = _floats(self.network)

    @torch.no_grad()
    def update(self, step: int, total_steps: int, finite: Tensor) -> None:
        """Changes nothing unless `finite`, which stays on the device."""
        # The window starts short, so that the random first weights are soon forgotten.
        window = min(self.share * total_steps, MAX_WINDOW, 1 + step / 9)
        if window <= 1:  # it has always equalled the weights, which a skipped step leaves as they were
            foreach_copy_(self.averaged, self.live)
            return
        changes = foreach_sub(self.live, self.averaged)
        foreach_mul_(changes, finite.to(changes[0].dtype) / window)
        foreach_add_(self.averaged, changes)


def _floats(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict(keep_vars=True).values() if tensor.is_floating_point()]
