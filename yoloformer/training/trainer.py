"""One optimizer step, and all the tensors that it changes."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yoloformer.config import Config
from yoloformer.data.loader import Chunk
from yoloformer.model.backbone import TimmBackbone
from yoloformer.model.head import Predictions
from yoloformer.model.loss import LOSS_NAMES, detection_loss
from yoloformer.model.network import Blueprint, YoloFormer
from yoloformer.training.norm import compile_norms_with_mish, synchronize_norms
from yoloformer.training.optimizers import Optimizers
from yoloformer.training.pretrained import freeze_first_layers, keep_depthwise_in_float32
from yoloformer.training.team import Team

LONGEST_AVERAGE = 10_000  # steps


class StepResult(NamedTuple):
    losses: list[float]
    gradient_norm: float
    stop: bool
    """Whether any worker asked to stop."""

    @property
    def finite(self) -> bool:
        return math.isfinite(sum(self.losses) + self.gradient_norm)


class Trainer:
    def __init__(self, blueprint: Blueprint, config: Config, team: Team, precision: str) -> None:
        self.config, self.team = config, team
        self.dtype: torch.dtype = getattr(torch, precision)
        weights_dtype = torch.promote_types(self.dtype, torch.float32)
        self.network = YoloFormer(blueprint).to(team.device, weights_dtype)
        self.average = copy.deepcopy(self.network).eval().requires_grad_(False)
        if isinstance(self.network.backbone, TimmBackbone):
            freeze_first_layers(self.network.backbone, config.optimizer.frozen_stride or 0)
            if team.device.type == "cpu" and self.is_mixed:
                keep_depthwise_in_float32(self.network.backbone)
        synchronize_norms(self.network, team)
        self.forward: Callable[..., Predictions] = self.network
        self.optimizers = Optimizers(self.network, config, self.dtype if precision == "bfloat16" else weights_dtype)
        # One buffer holds every gradient, the losses and the stop request: one collective, in a fixed order.
        self.shared = _flat_gradients(self.network, spare=len(LOSS_NAMES) + 1)
        self.gradients, self.losses, self.stop = self.shared.tensor_split([-len(LOSS_NAMES) - 1, -1])
        self.live, self.averaged = _floats(self.network), _floats(self.average)
        self.statistics = [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]
        self.clean_statistics = [buffer.clone() for buffer in self.statistics]

    def compile(self) -> None:
        """The whole network on a GPU. On a CPU that would take minutes, and norm and Mish give most of the gain."""
        if self.team.device.type == "cpu":
            compile_norms_with_mish(self.network, self.team, self.dtype)
        else:
            self.forward = torch.compile(self.network, dynamic=False)

    def step(
        self, chunks: list[Chunk], step: int, total_steps: int, loss_scale: float = 1, stop: bool = False
    ) -> StepResult:
        """Changes nothing, on any worker, if the loss or the gradient is not finite."""
        torch._foreach_copy_(self.clean_statistics, self.statistics)
        self.shared.zero_()
        for chunk in chunks:
            losses = self._losses(chunk.to(self.team.device)) / len(chunks)
            (losses.sum() * loss_scale).backward()
            self.losses += losses.detach()
        self.stop.fill_(stop)
        self.team.sum(self.shared)
        norm = torch.linalg.vector_norm(self.gradients) / loss_scale
        *totals, stops, length = torch.cat([self.losses, self.stop, norm.view(1)]).tolist()  # the one host sync
        result = StepResult(totals, length, stops > 0)
        if not result.finite:
            torch._foreach_copy_(self.statistics, self.clean_statistics)
            return result
        limit = self.config.optimizer.clip_norm
        if (scale := (limit / length if limit and length > limit else 1) / loss_scale) != 1:
            self.gradients *= scale
        self.optimizers.step(step, total_steps)
        # The window starts short, so that the random first weights are soon forgotten.
        window = min(self.config.optimizer.average * total_steps, LONGEST_AVERAGE, 1 + step / 9)
        torch._foreach_lerp_(self.averaged, self.live, 1 / max(window, 1))
        return result

    def _losses(self, chunk: Chunk) -> Tensor:
        """This worker's part of the chunk's mean loss."""
        with torch.autocast(self.team.device.type, self.dtype if self.is_mixed else None, enabled=self.is_mixed):
            predictions = self.forward(chunk.images, chunk.noise)
        anchors, size = self.network.head.anchors, chunk.images.shape[1]
        sums = detection_loss(predictions, chunk.targets, anchors, size, self.config.loss)
        return sums.losses / self.team.sum(sums.positives).clamp(min=1)

    @property
    def is_mixed(self) -> bool:
        return self.dtype.itemsize < torch.float32.itemsize

    def state(self) -> dict[str, Mapping[str, Tensor]]:
        return {
            "network": self.network.state_dict(),
            "average": self.average.state_dict(),
            "optimizer": self.optimizers.state(),
        }

    def load_state(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        self.network.load_state_dict(state["network"])
        self.average.load_state_dict(state.get("average") or state["network"])
        self.optimizers.load_state(dict(state.get("optimizer", {})))


def _floats(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def _flat_gradients(network: nn.Module, spare: int) -> Tensor:
    """Makes each parameter's gradient a view of one buffer, with `spare` more elements at its end."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    flat, offset = parameters[0].new_zeros(sum(p.numel() for p in parameters) + spare), 0
    for parameter in parameters:
        parameter.grad = flat.as_strided(parameter.shape, parameter.stride(), offset)
        offset += parameter.numel()
    return flat
