"""Which parameter learns under which optimizer, and at what rate in each step."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from yoloformer.config import ResolvedConfig
from yoloformer.model.network import YoloFormer
from yoloformer.training.muon import Muon

NOT_FOR_MUON = ("head.output.", "head.class_output.", "backbone.stem.", "backbone.body.")


def lr_schedule(step: int, total_steps: int, warmup: float) -> float:
    """The share of the peak rate: a line from 0 up to 1, then a cosine down to 0."""
    done = (step + 0.5) / total_steps
    return done / warmup if done < warmup else (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2


class Optimizers:
    """The network's optimizers as one. Its parameters must have gradients."""

    def __init__(self, network: YoloFormer, config: ResolvedConfig, muon_dtype: torch.dtype) -> None:
        self.settings = settings = config.optimizer
        decay = config.regularizer.l2
        for_muon: list[Tensor] = []
        grouped = defaultdict(list)
        self.parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        for name, parameter in self.parameters.items():
            is_kernel = parameter.ndim == 4
            if settings.name == "muon" and is_kernel and not name.startswith(NOT_FOR_MUON):
                for_muon.append(parameter)
            else:
                scale = settings.backbone_lr_scale if name.startswith("backbone.body.") else 1
                grouped[settings.lr * scale, decay * is_kernel].append(parameter)
        groups = [{"params": members, "lr": lr, "weight_decay": wd} for (lr, wd), members in grouped.items()]
        fused = (
            torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
            if settings.name == "sgd"
            else torch.optim.AdamW(groups, betas=(settings.momentum, 0.99), fused=True)
        )
        # A skipped step makes the state, which SGD would leave unset if its first real step were skipped.
        _step(fused, torch.ones((), device=next(network.parameters()).device))
        self.parts: list[torch.optim.Optimizer] = [fused]
        if for_muon:
            self.parts.append(Muon(for_muon, settings.muon_lr, settings.momentum, decay, muon_dtype))
        self.param_groups = [group for part in self.parts for group in part.param_groups]
        self.peaks = [group["lr"] for group in self.param_groups]
        self.load_state({})

    def step(self, step: int, total_steps: int, finite: Tensor) -> None:
        """Changes nothing unless `finite`, which stays on the device."""
        factor = lr_schedule(step, total_steps, self.settings.warmup)
        for group, peak in zip(self.param_groups, self.peaks, strict=True):
            group["lr"] = peak * factor
        found_inf = (~finite).float()
        for part in self.parts:
            _step(part, found_inf)

    def state(self) -> dict[str, Tensor]:
        """Keyed by `parameter name/slot`."""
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
            value.copy_(tensors[key]) if tensors else value.zero_()


def _step(optimizer: torch.optim.Optimizer, found_inf: Tensor) -> None:
    optimizer.found_inf = found_inf  # type: ignore[attr-defined]  # how GradScaler has a fused optimizer skip a step
    optimizer.step()
