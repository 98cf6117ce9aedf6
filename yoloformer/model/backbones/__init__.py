"""Backbones: each turns images into the feature maps that its spec states."""

from yoloformer.model.attention import attention_maker
from yoloformer.model.backbones.base import Backbone
from yoloformer.model.backbones.cspdarknet import CSPDarknet
from yoloformer.model.backbones.timm_cnn import TimmBackbone
from yoloformer.model.spec import CSPDarknetSpec, ModelSpec, TimmSpec


def build_backbone(model: ModelSpec) -> Backbone:
    spec = model.architecture.backbone
    attention = attention_maker(spec.attention, model.shake_shake)
    match spec:
        case CSPDarknetSpec():
            return CSPDarknet(spec, attention)
        case TimmSpec():
            return TimmBackbone(spec, attention)
