"""The exponential moving average (EMA) of the weights, which is what is scored and saved."""

import copy

import torch
from torch import Tensor, nn

from yoloformer.model.network import YoloFormer

MAX_WINDOW = 10_000  # steps


class EMA:
    """Averages the parameters and running statistics of `network` over about `share` of the run."""

    def __init__(self, network: YoloFormer, share: float) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self.share = share
        self.live, self.averaged = _floats(network), _floats(self.network)

    @torch.no_grad()
    def update(self, step: int, total_steps: int, finite: Tensor) -> None:
        """Changes nothing unless `finite`, which stays on the device."""
        # The window starts short, so that the random first weights are soon forgotten.
        window = min(self.share * total_steps, MAX_WINDOW, 1 + step / 9)
        if window <= 1:  # it has always equalled the weights, which a skipped step leaves as they were
            torch._foreach_copy_(self.averaged, self.live)
            return
        changes = torch._foreach_sub(self.live, self.averaged)
        torch._foreach_mul_(changes, finite.to(changes[0].dtype) / window)
        torch._foreach_add_(self.averaged, changes)


def _floats(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict(keep_vars=True).values() if tensor.is_floating_point()]
