"""The description of a model that its weights file, its checkpoints and its exports carry. It needs no PyTorch.

A network is built from these numbers alone, and never from the name of a size or a variant. Field names are stored.
"""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from yoloformer.config import ModelConfig, Settings
from yoloformer.support.errors import UserError

MIN_IMAGE_SIZE = 64
MAX_IMAGE_SIZE = 4096

# Bounded, so that a damaged file is refused before it can fill the memory.
Width = Annotated[int, Field(ge=1, le=8192)]
Depth = Annotated[int, Field(ge=0, le=64)]
Few = Annotated[int, Field(ge=1, le=16)]


class AttentionSpec(Settings):
    """The gates of convolutional self-attention. An added variant uses only its name."""

    name: str
    gate_ratio: Annotated[float, Field(gt=0, le=1)] = 0.5
    heads: Few = 1
    """Parts that a branch is split into by channel, each with a 3x3 convolution of its own."""
    branches: Few = 1
    """Parallel 1x1 units, which are summed."""
    spatial_branches: Few = 1
    """How many of the branches end in a 3x3 convolution."""

    def gate_width(self, width: int) -> int:
        return max(1, round(width * self.gate_ratio / self.heads)) * self.heads


class BackboneSpec(Settings):
    """What every backbone states of itself, for the neck, the head, the loader and the detector."""

    strides: tuple[int, int, int] = (8, 16, 32)
    """Of its feature maps: p3, p4 and p5."""
    widths: tuple[Width, Width, Width]
    """Their channels."""
    size_multiple: Annotated[int, Field(ge=1)] = 32
    """It takes images whose sides are multiples of this."""
    attention: AttentionSpec | None
    """None gives YOLOv4's residual blocks in place of transformer blocks."""

    @property
    def block_count(self) -> int:
        """Blocks that may hold attention, each of which gets shake-shake noise of its own."""
        return len(self.strides)


class CSPDarknetSpec(BackboneSpec):
    kind: Literal["cspdarknet"] = "cspdarknet"
    blocks: Annotated[tuple[Depth, ...], Field(min_length=3, max_length=5)]
    """In each stage. With four stages the stem takes the place of the first, which is the slowest."""
    plain_stages: Depth
    """The first stages keep YOLOv4's blocks: attention on their large, narrow maps costs more than it earns."""

    @property
    def block_count(self) -> int:
        return sum(self.blocks)

    @model_validator(mode="after")
    def _widths_double(self) -> Self:
        p3, p4, p5 = self.widths
        if (p4, p5) != (2 * p3, 4 * p3):
            raise ValueError("each stage of CSPDarknet doubles the width")
        return self


class TimmSpec(BackboneSpec):
    kind: Literal["timm"] = "timm"
    name: str


class PANetSpec(Settings):
    merge_layers: Depth
    """Convolutions after each concatenation."""
    upsample: Literal["nearest", "bilinear"]


class YoloHeadSpec(Settings):
    kind: Literal["yolo"] = "yolo"
    decoupled: bool
    """Classes have a branch of their own, and both branches add the backbone's map to their hidden layer."""
    centre_scales: tuple[float, float, float]
    """For each stride, the width in cells of the range that a box's centre may take: darknet's `scale_x_y`."""


class Architecture(Settings):
    backbone: Annotated[CSPDarknetSpec | TimmSpec, Field(discriminator="kind")]
    neck: PANetSpec
    head: YoloHeadSpec


class ModelSpec(Settings):
    """All that prediction needs besides the weights."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    model: ModelConfig
    """The settings that `architecture` was made from, which `--init` takes over."""
    architecture: Architecture
    classes: list[str]
    anchors: list[tuple[float, float]] = []
    """Widths and heights in pixels, smallest first, for a head that has anchors."""
    image_size: int
    shake_shake: bool = False
    nms_iou: float = 0.5
    max_boxes: int = Field(default=0, validation_alias="most_boxes", serialization_alias="most_boxes")
    """The most objects in one image of the training dataset, which the detection cap follows."""


def require_image_size(image_size: int, model: ModelSpec) -> None:
    multiple = model.architecture.backbone.size_multiple
    if image_size % multiple or not MIN_IMAGE_SIZE <= image_size <= MAX_IMAGE_SIZE:
        raise UserError(
            f"The image size cannot be {image_size}. "
            f"Give a multiple of {multiple}, from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}."
        )
