"""The whole detector network."""

import torch
from torch import Tensor, nn

from yoloformer.model.backbones import build_backbone
from yoloformer.model.heads import head_class
from yoloformer.model.heads.base import Outputs
from yoloformer.model.neck import PANet
from yoloformer.model.parameters import ParameterGroup, Role
from yoloformer.model.regularizers import Noise
from yoloformer.model.spec import ModelSpec


class YoloFormer(nn.Module):
    """A backbone, a neck and a head. It knows nothing of workers or optimizers."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = build_backbone(spec)
        self.neck = PANet(spec.architecture.neck, self.backbone.spec.widths)
        self.head = head_class(spec)(spec)
        self.to(memory_format=torch.channels_last)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, images: Tensor, noise: Noise = Noise()) -> Outputs:  # noqa: B008
        """From (images, height, width, 3) RGB bytes to what the head's `loss` and `decode` take."""
        pixels = images.permute(0, 3, 1, 2).to(next(self.parameters()).dtype) / 255  # channels-last without a copy
        features = self.backbone(pixels, noise)
        return self.head(self.neck(features), features, noise.drop)

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(images, candidates, 4) boxes and (images, candidates, classes) scores, before NMS."""
        return self.head.decode(self(images))

    def parts(self) -> list[nn.Module]:
        """The stages that hold all of its parameters, and that `forward` calls once each."""
        return [*self.backbone.parts(), self.neck, self.head]

    def parameter_groups(self) -> list[ParameterGroup]:
        neck = ParameterGroup(Role.HIDDEN, list(self.neck.parameters()))
        return [*self.backbone.parameter_groups(), neck, *self.head.parameter_groups()]

    def halve_layers(self) -> None:
        """Makes all float16 but the head's decoding, since float16 cannot place a box in a large image."""
        for layer in (self.backbone, self.neck, *self.head.children()):
            layer.half()
