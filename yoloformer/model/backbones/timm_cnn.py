"""A convolutional ImageNet model from timm as the backbone."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yoloformer.model.attention import AttentionMaker
from yoloformer.model.backbones.base import Backbone
from yoloformer.model.backbones.blocks import make_block, per_block
from yoloformer.model.layers import ConvNormAct
from yoloformer.model.parameters import ParameterGroup, Role, parameter_groups
from yoloformer.model.regularizers import Noise, drop_channels
from yoloformer.model.spec import TimmSpec
from yoloformer.support.errors import UserError, nearest
from yoloformer.support.process_state import log_level
from yoloformer.support.storage import Location


class TimmBackbone(Backbone):
    """timm's model as its `body`, with a projection and one block on each of the body's maps."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: TimmSpec, attention: AttentionMaker | None) -> None:
        super().__init__(spec)
        self.name = spec.name
        self.body = _timm_features(spec.name, pretrained=False)
        # Of several maps at one stride, the last is taken.
        index_by_stride = {stride: index for index, stride in enumerate(self.body.feature_info.reduction())}
        if not set(spec.strides) <= set(index_by_stride) or getattr(self.body, "output_fmt", "NCHW") != "NCHW":
            raise UserError(f"--model.backbone {spec.name} has no channels-first features at strides 8, 16 and 32.")
        self.outputs = [index_by_stride[stride] for stride in spec.strides]
        channels = self.body.feature_info.channels()
        self.projections = nn.ModuleList(
            ConvNormAct(channels[index], width, 1) for index, width in zip(self.outputs, spec.widths, strict=True)
        )
        self.blocks = nn.ModuleList(make_block(width, width // 2, attention) for width in spec.widths)
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(self.body.pretrained_cfg[statistic]).view(1, 3, 1, 1))

    def forward(self, images: Tensor, noise: Noise) -> list[Tensor]:
        maps = self.body((images - self.mean) / self.std)
        shake_weights = per_block(noise.shake, len(self.outputs))
        masks = per_block(noise.channels, len(self.outputs))
        features = []
        for level, index in enumerate(self.outputs):
            projected = self.projections[level](drop_channels(maps[index], masks[level]))
            features.append(self.blocks[level](projected, shake_weights[level]))
        return features

    def parts(self) -> list[nn.Module]:
        return [self.body, *self.projections, *self.blocks]

    def parameter_groups(self) -> list[ParameterGroup]:
        return parameter_groups(self, Role.PRETRAINED, [self.body])

    def load_pretrained(self, file: Location | None) -> None:
        try:
            if file:
                with file.local_copy() as path:
                    pretrained = _timm_features(self.name, pretrained=True, file=str(path))
            else:
                pretrained = _timm_features(self.name, pretrained=True)
        except UserError:
            raise
        except Exception as error:  # timm passes on whatever its downloader or a file's loader raises
            cause = str(error).strip().partition("\n")[0]
            if file:
                raise UserError(f"--model.backbone-weights {file} does not hold {self.name}: {cause}") from None
            raise UserError(
                f"Could not download the weights of {self.name} ({cause}). "
                "Give them as a file with --model.backbone-weights, or use --recipe scratch."
            ) from None
        self.body.load_state_dict(pretrained.state_dict())

    def freeze(self, max_stride: int) -> None:
        """Layers on the largest maps cost the most and have the least to learn. Every norm keeps ImageNet's statistics.

        Layers past the last map that we use are frozen too, since DDP would wait for their gradients.
        """
        body = self.body.eval().requires_grad_()
        parameters = list(body.parameters())
        maps = body(self.mean.expand(1, 3, 64, 64))

        # timm's models share no naming of their stages, so autograd says which weights make a map.
        def makers_of(features: list[Tensor]) -> list[bool]:
            if not features:
                return [False] * len(parameters)
            sums = [x.sum() for x in features]
            gradients = torch.autograd.grad(sums, parameters, allow_unused=True, retain_graph=True)
            return [gradient is not None for gradient in gradients]

        frozen_maps = sum(stride <= max_stride for stride in body.feature_info.reduction())
        early = makers_of([maps[frozen_maps - 1]] if frozen_maps else [])
        used = makers_of([maps[index] for index in self.outputs])
        for parameter, is_early, is_used in zip(parameters, early, used, strict=True):
            parameter.requires_grad_(is_used and not is_early)

    def adapt_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """On a CPU, a depthwise convolution's backward pass is several times slower in bfloat16."""
        if device.type != "cpu" or dtype.itemsize >= torch.float32.itemsize:
            return
        for module in self.body.modules():
            if isinstance(module, nn.Conv2d) and module.groups == module.in_channels and module.weight.requires_grad:
                module.forward = partial(_in_float32, module.forward)  # type: ignore[method-assign]


def _in_float32(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return forward(x.float()).to(x.dtype)


def _timm_features(name: str, pretrained: bool, file: str | None = None) -> Any:
    import timm  # takes a second, which only this backbone should pay

    if not timm.is_model(name):  # also keeps out hub addresses, which a weights file could otherwise name
        raise UserError(f"timm has no model {name!r}. The nearest are {nearest(name, timm.list_models())}.")
    overlay = {"file": file, "custom_load": False} if file else None
    try:
        with log_level("timm", logging.ERROR):  # it remarks on the classifier that we leave out
            return timm.create_model(name, pretrained=pretrained, features_only=True, pretrained_cfg_overlay=overlay)
    except RuntimeError as error:
        if pretrained:
            raise
        raise UserError(f"--model.backbone {name} cannot be used: {error}") from None
