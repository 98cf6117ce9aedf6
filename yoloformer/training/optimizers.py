"""Which parameter learns under which optimizer, and at what rate in each step."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from yoloformer.config import ResolvedConfig
from yoloformer.model.network import YoloFormer
from yoloformer.model.parameters import Role, is_kernel, linear_weights
from yoloformer.support.torch_internals import step_unless
from yoloformer.training.muon import Muon


def lr_schedule(step: int, total_steps: int, warmup: float) -> float:
    """The learning rate as a share of its peak: linear warm-up from 0, then cosine annealing to 0."""
    done = (step + 0.5) / total_steps
    if done < warmup:
        return done / warmup
    return (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2


class Optimizers:
    """The network's optimizers as one. Its parameters must have gradients."""

    def __init__(self, network: YoloFormer, config: ResolvedConfig, muon_dtype: torch.dtype) -> None:
        settings = config.optimizer
        self.warmup = settings.warmup
        self.parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        for_muon, groups = _sort_parameters(network, config)
        fused = (
            torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
            if settings.name == "sgd"
            else torch.optim.AdamW(groups, betas=(settings.momentum, 0.99), fused=True)
        )
        # A skipped step makes the state, which SGD would leave unset if its first real step were skipped.
        step_unless(fused, torch.ones((), device=network.device))
        self.parts: list[torch.optim.Optimizer] = [fused]
        if for_muon:
            self.parts.append(Muon(for_muon, settings.muon_lr, settings.momentum, config.regularizer.l2, muon_dtype))
        self.param_groups = [group for part in self.parts for group in part.param_groups]
        self.peaks = [group["lr"] for group in self.param_groups]
        self.load_state({})

    def step(self, step: int, total_steps: int, finite: Tensor) -> None:
        """Changes nothing unless `finite`, which stays on the device."""
        factor = lr_schedule(step, total_steps, self.warmup)
        for group, peak in zip(self.param_groups, self.peaks, strict=True):
            group["lr"] = peak * factor
        found_inf = (~finite).float()
        for part in self.parts:
            step_unless(part, found_inf)

    def state(self) -> dict[str, Tensor]:
        """Keyed by `parameter name/slot`. The tensors are the optimizers' own, so that loading can fill them.

        PyTorch's `get_optimizer_state_dict` gives the same, and takes far longer.
        """
        return {
            f"{name}/{slot}": value
            for name, parameter in self.parameters.items()
            for part in self.parts
            for slot, value in part.state.get(parameter, {}).items()
            if value is not None
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        """No tensors at all are the state before the first step."""
        for key, value in self.state().items():
            if tensors:
                value.copy_(tensors[key])
            else:
                value.zero_()


def _sort_parameters(network: YoloFormer, config: ResolvedConfig) -> tuple[list[Tensor], list[dict[str, Any]]]:
    """The kernels for Muon, and groups of all other trained parameters by their rate and weight decay."""
    settings = config.optimizer
    decayed_linear = linear_weights(network) if config.regularizer.l2_linear else set()
    for_muon: list[Tensor] = []
    grouped = defaultdict(list)
    for role, parameters in network.parameter_groups():
        lr = settings.lr * (settings.backbone_lr_scale if role is Role.PRETRAINED else 1)
        for parameter in parameters:
            if not parameter.requires_grad:
                continue
            if settings.name == "muon" and role is Role.HIDDEN and is_kernel(parameter):
                for_muon.append(parameter)
            else:
                decays = is_kernel(parameter) or parameter in decayed_linear
                grouped[lr, config.regularizer.l2 if decays else 0.0].append(parameter)
    return for_muon, [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in grouped.items()]
