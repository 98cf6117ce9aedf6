"""Backbones: each turns an image into feature maps at strides 8, 16 and 32."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from yoloformer.errors import UserError, nearest
from yoloformer.model.attention import AttentionMaker, TransformerBlock
from yoloformer.model.layers import ConvUnit
from yoloformer.model.regularizers import Noise, drop_channels

STRIDES = (8, 16, 32)


@dataclass(frozen=True)
class Size:
    width: int
    """Channels per pixel of stride: each stage doubles both."""
    blocks: tuple[int, ...]
    """In each stage. With four stages the stem takes the place of the first, which is the slowest."""
    plain_stages: int = 1
    """The first stages keep YOLOv4's blocks: attention on their large, narrow maps costs more than it earns."""
    merge_layers: int = 5
    """Convolutions after each concatenation in the neck."""
    decoupled_head: bool = True
    """It learns classes sooner than YOLOv4's."""

    @property
    def output_widths(self) -> list[int]:
        return [self.width * stride for stride in STRIDES]

    @property
    def stem_stride(self) -> int:
        return STRIDES[-1] // 2 ** len(self.blocks)


SIZES = {
    "nano": Size(8, (1, 1, 1, 1), merge_layers=3),
    "small": Size(16, (1, 2, 2, 1)),
    "medium": Size(24, (2, 4, 4, 2)),
    "paper": Size(32, (1, 2, 8, 8, 4), plain_stages=0, decoupled_head=False),
}


class ResidualBlock(nn.Module):
    """YOLOv4's block, which the transformer block replaces."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.body = nn.Sequential(ConvUnit(width, inner, 1), ConvUnit(inner, width, 3))

    def forward(self, x: Tensor, shake_weights: Tensor | None = None) -> Tensor:
        return x + self.body(x)


def _block(width: int, inner: int, attention: AttentionMaker | None) -> nn.Module:
    return TransformerBlock(width, attention) if attention else ResidualBlock(width, inner)


def _per_block(noise: Tensor | None) -> Iterator[Tensor | None]:
    return repeat(None) if noise is None else iter(noise.unbind(1))


class Stage(nn.Module):
    """Halves the resolution, then sends one copy of the features through the blocks and one around them."""

    def __init__(self, width: int, path_width: int, blocks: int, attention: AttentionMaker | None) -> None:
        super().__init__()
        self.downsample = ConvUnit(width // 2, width, 3, stride=2)
        self.bypass = ConvUnit(width, path_width, 1)
        self.enter = ConvUnit(width, path_width, 1)
        self.blocks = nn.ModuleList(_block(path_width, width // 2, attention) for _ in range(blocks))
        self.leave = ConvUnit(path_width, path_width, 1)
        self.merge = ConvUnit(2 * path_width, width, 1)

    def forward(self, x: Tensor, shake_weights: list[Tensor | None]) -> Tensor:
        x = self.downsample(x)
        processed = self.enter(x)
        for block, weights in zip(self.blocks, shake_weights, strict=True):
            processed = block(processed, weights)
        return self.merge(torch.cat([self.leave(processed), self.bypass(x)], 1))


class CSPDarknet(nn.Module):
    def __init__(self, size: Size, attention: AttentionMaker | None) -> None:
        super().__init__()
        self.block_count, self.blocks_by_stage = sum(size.blocks), size.blocks
        self.stem = ConvUnit(3, size.width * size.stem_stride, 3, size.stem_stride)
        self.stages = nn.ModuleList()
        for index, blocks in enumerate(size.blocks):
            stride = size.stem_stride * 2 ** (index + 1)
            width = size.width * stride
            own = attention if index >= size.plain_stages else None
            self.stages.append(Stage(width, width // 2 if stride > 2 else width, blocks, own))

    def parts(self) -> list[nn.Module]:
        return [self.stem, *self.stages]

    def forward(self, images: Tensor, noise: Noise) -> list[Tensor]:
        x, shake_weights, outputs = self.stem(images), _per_block(noise.shake), []
        for stage, blocks in zip(self.stages, self.blocks_by_stage, strict=True):
            x = stage(x, [next(shake_weights) for _ in range(blocks)])
            outputs.append(x)
        return outputs[-len(STRIDES) :]


class TimmBackbone(nn.Module):
    """An ImageNet model, with a projection and one block on each of its outputs."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: Size, attention: AttentionMaker | None) -> None:
        super().__init__()
        self.name, self.block_count = name, len(STRIDES)
        self.body = _timm_features(name, pretrained=False)
        strides, widths = self.body.feature_info.reduction(), self.body.feature_info.channels()
        if not set(STRIDES) <= set(strides) or getattr(self.body, "output_fmt", "NCHW") != "NCHW":
            raise UserError(f"--model.backbone {name} has no channels-first features at strides 8, 16 and 32.")
        self.outputs = [max(index for index, s in enumerate(strides) if s == stride) for stride in STRIDES]
        self.projections = nn.ModuleList(
            ConvUnit(widths[index], width, 1) for index, width in zip(self.outputs, size.output_widths, strict=True)
        )
        self.blocks = nn.ModuleList(_block(width, width // 2, attention) for width in size.output_widths)
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(self.body.pretrained_cfg[statistic]).view(1, 3, 1, 1))

    def load_imagenet_weights(self, file: str | None) -> None:
        """From a local file, or else from the Hugging Face hub."""
        try:
            pretrained = _timm_features(self.name, pretrained=True, file=file)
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

    def parts(self) -> list[nn.Module]:
        return [self.body, *self.projections, *self.blocks]

    def forward(self, images: Tensor, noise: Noise) -> list[Tensor]:
        features = self.body((images - self.mean) / self.std)
        shake_weights, masks = _per_block(noise.shake), _per_block(noise.channels)
        return [
            block(project(drop_channels(features[index], next(masks))), next(shake_weights))
            for index, project, block in zip(self.outputs, self.projections, self.blocks, strict=True)
        ]


def _timm_features(name: str, pretrained: bool, file: str | None = None) -> Any:
    import timm  # takes a second, which only this backbone should pay

    if not timm.is_model(name):  # also keeps out hub addresses, which a weights file could otherwise name
        raise UserError(f"timm has no model {name!r}. The nearest are {nearest(name, timm.list_models())}.")
    logging.getLogger("timm").setLevel(logging.ERROR)  # it remarks on the classifier that we leave out
    overlay = {"file": file, "custom_load": False} if file else None
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True, pretrained_cfg_overlay=overlay)
    except RuntimeError as error:
        if pretrained:
            raise
        raise UserError(f"--model.backbone {name} cannot be used: {error}") from None
