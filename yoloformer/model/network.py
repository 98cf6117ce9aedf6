"""The whole detector network, and the description that rebuilds it."""

import torch
from torch import Tensor, nn

from yoloformer.config import ModelConfig, Settings
from yoloformer.model.attention import attention_maker
from yoloformer.model.backbone import SIZES, CSPDarknet, TimmBackbone
from yoloformer.model.head import Head, Predictions
from yoloformer.model.neck import Neck
from yoloformer.model.regularizers import Noise


class Blueprint(Settings):
    """All that prediction needs besides the weights."""

    model: ModelConfig
    classes: list[str]
    anchors: list[tuple[float, float]]
    image_size: int
    shake_shake: bool = False
    nms_iou: float = 0.5
    most_boxes: int = 0
    """The most objects in one image of the training dataset, which the detection cap follows."""


class YoloFormer(nn.Module):
    """YOLOv4, with or without attention. It knows nothing of workers or devices."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        config = blueprint.model
        size = SIZES[config.size]
        attention = attention_maker(config.attention, config.gate_ratio, blueprint.shake_shake)
        self.backbone: CSPDarknet | TimmBackbone = (
            TimmBackbone(config.backbone, size, attention) if config.backbone else CSPDarknet(size, attention)
        )
        self.neck = Neck(size.output_widths, size.merge_layers, config.upsample)
        anchors = torch.tensor(blueprint.anchors)
        self.head = Head(size.output_widths, len(blueprint.classes), anchors, config.decoding, size.decoupled_head)
        self.to(memory_format=torch.channels_last)

    def parts(self) -> list[nn.Module]:
        """The stages that hold all of its parameters, and that `forward` calls once each."""
        return [*self.backbone.parts(), self.neck, self.head]

    def forward(self, images: Tensor, noise: Noise = Noise()) -> Predictions:  # noqa: B008
        """`images` is (images, height, width, 3) RGB bytes, with sides that are multiples of 32."""
        pixels = images.permute(0, 3, 1, 2).to(next(self.parameters()).dtype) / 255  # channels-last without a copy
        features = self.backbone(pixels, noise)
        return self.head(self.neck(features), features, noise.drop)
