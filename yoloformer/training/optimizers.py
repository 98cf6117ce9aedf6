"""Which parameter learns under which optimizer, and at what rate in each step."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from yoloformer.config import Config
from yoloformer.model.network import YoloFormer
from yoloformer.training.muon import Muon

COUPLED_DECAY, DECOUPLED_DECAY = 0.0005, 0.05
NOT_FOR_MUON = ("head.output.", "head.class_output.", "backbone.stem.", "backbone.body.")


def rate_factor(step: int, total_steps: int, warmup: float) -> float:
    """A line from 0 up to 1, then a cosine down to 0."""
    done = (step + 0.5) / total_steps
    return done / warmup if done < warmup else (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2


class Optimizers:
    def __init__(self, network: YoloFormer, config: Config, muon_dtype: torch.dtype) -> None:
        self.settings = settings = config.optimizer
        decay = config.regularizer.l2
        if decay is None:
            decay = COUPLED_DECAY if settings.name == "sgd" else DECOUPLED_DECAY
        for_muon, grouped = [], defaultdict(list)
        self.parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        for name, parameter in self.parameters.items():
            is_kernel = parameter.ndim == 4
            if settings.name == "muon" and is_kernel and not name.startswith(NOT_FOR_MUON):
                for_muon.append(parameter)
            else:
                scale = settings.backbone_lr_scale if name.startswith("backbone.body.") else 1
                grouped[settings.lr * scale, decay * is_kernel].append(parameter)
        groups = [{"params": members, "lr": lr, "weight_decay": wd} for (lr, wd), members in grouped.items()]
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
            if settings.name == "sgd"
            else torch.optim.AdamW(groups, betas=(settings.momentum, 0.99), fused=True)
        ]
        if for_muon:
            self.parts.append(Muon(for_muon, settings.muon_lr, settings.momentum, decay, muon_dtype))
        self.peaks = [(group, group["lr"]) for part in self.parts for group in part.param_groups]

    def step(self, step: int, total_steps: int) -> None:
        factor = rate_factor(step, total_steps, self.settings.warmup)
        for group, peak in self.peaks:
            group["lr"] = peak * factor
        for part in self.parts:
            part.step()

    def state(self) -> dict[str, Tensor]:
        """Keyed by `parameter name/slot`."""
        return {
            f"{name}/{slot}": value
            for name, parameter in self.parameters.items()
            for part in self.parts
            for slot, value in part.state.get(parameter, {}).items()
            if value is not None
        }

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        slots: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for key, value in tensors.items():
            name, _, slot = key.partition("/")
            parameter = self.parameters[name]
            # Fused optimizers need their state laid out as its parameter is.
            placed = (
                value.to(parameter.device, copy=True) if slot == "step" else torch.empty_like(parameter).copy_(value)
            )
            slots[parameter][slot] = placed
        for part in self.parts:
            part.state.clear()
            part.state.update({p: slots[p] for group in part.param_groups for p in group["params"] if p in slots})
