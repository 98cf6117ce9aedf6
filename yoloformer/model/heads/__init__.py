"""Detection heads: each turns feature maps into boxes and scores, and knows how to learn them."""

from yoloformer.model.heads.base import Head
from yoloformer.model.heads.yolo.head import YoloHead
from yoloformer.model.spec import ModelSpec, YoloHeadSpec


def head_class(model: ModelSpec) -> type[Head]:
    match model.architecture.head:
        case YoloHeadSpec():
            return YoloHead
