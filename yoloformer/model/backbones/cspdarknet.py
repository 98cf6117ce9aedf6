"""CSPDarknet, YOLOv4's backbone (Bochkovskiy et al., 2020), with or without transformer blocks."""

import torch
from torch import Tensor, nn

from yoloformer.model.attention import AttentionMaker
from yoloformer.model.backbones.base import Backbone
from yoloformer.model.backbones.blocks import make_block, per_block
from yoloformer.model.layers import ConvNormAct
from yoloformer.model.parameters import ParameterGroup, Role, parameter_groups
from yoloformer.model.regularizers import Noise
from yoloformer.model.spec import CSPDarknetSpec


class CSPStage(nn.Module):
    """A cross-stage partial (CSP) stage: half the resolution, with one path through its blocks and one around."""

    def __init__(self, width: int, path_width: int, blocks: int, attention: AttentionMaker | None) -> None:
        super().__init__()
        self.downsample = ConvNormAct(width // 2, width, 3, stride=2)
        self.bypass = ConvNormAct(width, path_width, 1)
        self.enter = ConvNormAct(width, path_width, 1)
        self.blocks = nn.ModuleList(make_block(path_width, width // 2, attention) for _ in range(blocks))
        self.leave = ConvNormAct(path_width, path_width, 1)
        self.merge = ConvNormAct(2 * path_width, width, 1)

    def forward(self, x: Tensor, shake_weights: list[Tensor | None]) -> Tensor:
        x = self.downsample(x)
        processed = self.enter(x)
        for block, weights in zip(self.blocks, shake_weights, strict=True):
            processed = block(processed, weights)
        return self.merge(torch.cat([self.leave(processed), self.bypass(x)], 1))


class CSPDarknet(Backbone):
    def __init__(self, spec: CSPDarknetSpec, attention: AttentionMaker | None) -> None:
        super().__init__(spec)
        self.blocks_by_stage = spec.blocks
        # Each stage doubles both the stride and the width.
        stride = spec.strides[-1] // 2 ** len(spec.blocks)
        width = spec.widths[-1] // 2 ** len(spec.blocks)
        self.stem = ConvNormAct(3, width, 3, stride)
        self.stages = nn.ModuleList()
        for index, blocks in enumerate(spec.blocks):
            stride *= 2
            width *= 2
            path_width = width // 2 if stride > 2 else width
            self.stages.append(CSPStage(width, path_width, blocks, attention if index >= spec.plain_stages else None))

    def forward(self, images: Tensor, noise: Noise) -> list[Tensor]:
        shake_weights = iter(per_block(noise.shake, sum(self.blocks_by_stage)))
        x = self.stem(images)
        features = []
        for stage, blocks in zip(self.stages, self.blocks_by_stage, strict=True):
            x = stage(x, [next(shake_weights) for _ in range(blocks)])
            features.append(x)
        return features[-3:]

    def parts(self) -> list[nn.Module]:
        return [self.stem, *self.stages]

    def parameter_groups(self) -> list[ParameterGroup]:
        return parameter_groups(self, Role.BOUNDARY, [self.stem])
