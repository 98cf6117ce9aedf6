"""Reading darknet's `yolov4.weights`: bare numbers, in the order of the layers in `yolov4.cfg`."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from yoloformer.model.files import DARKNET_MODEL
from yoloformer.model.heads.yolo.anchors import darknet_anchors
from yoloformer.model.heads.yolo.predictions import ANCHORS_PER_CELL
from yoloformer.model.metadata import VERSION_1
from yoloformer.model.network import YoloFormer
from yoloformer.model.spec import ModelSpec
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location

YOLOV4 = VERSION_1.architecture(DARKNET_MODEL)  # fixed, as darknet's own is
IMAGE_SIZE = 512
HEADER_NUMBERS = 5  # three of version, and a 64-bit count of the images seen
# Each part's units already stand in darknet's order, but darknet puts the heads between the parts.
PARTS = (
    *("backbone", "neck.pooling", "neck.down_to_middle", "neck.down_to_fine", "head.hidden.0", "head.output.0"),
    *("neck.up_to_middle", "head.hidden.1", "head.output.1"),
    *("neck.up_to_coarse", "head.hidden.2", "head.output.2"),
)
UNIT = ("norm.bias", "norm.weight", "norm.running_mean", "norm.running_var", "conv.weight")


def read_darknet(file: Location) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The file names no classes. Eighty are taken for COCO's, and any other number for unknown ones."""
    data = file.read_bytes()
    numbers = torch.from_numpy(np.frombuffer(data, "<f4", len(data) // 4).copy())[HEADER_NUMBERS:]
    per_class = ANCHORS_PER_CELL * sum(width + 1 for width in YOLOV4.backbone.widths)
    without_classes = sum(shape.numel() for shape in _shapes(["one"]).values()) - per_class
    count, left_over = divmod(len(numbers) - without_classes, per_class)
    if left_over or count < 1:
        raise UserError(f"{file} is truncated, or is not a full-size YOLOv4. Give darknet's yolov4.weights.")
    coco = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    classes = [name for name in coco if name != "N/A"]
    if count != len(classes):
        classes = [f"darknet class {number}" for number in range(count)]
    shapes = _shapes(classes)
    parts = numbers.split([shape.numel() for shape in shapes.values()])
    return _spec(classes), {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def _spec(classes: list[str]) -> ModelSpec:
    anchors = darknet_anchors(IMAGE_SIZE).tolist()
    return ModelSpec(model=DARKNET_MODEL, architecture=YOLOV4, classes=classes, anchors=anchors, image_size=IMAGE_SIZE)


def _shapes(classes: list[str]) -> dict[str, torch.Size]:
    with torch.device("meta"):
        tensors = YoloFormer(_spec(classes)).state_dict()
    return {name: tensors[name].shape for name in _names_in_file_order(list(tensors))}


def _names_in_file_order(names: list[str]) -> Iterator[str]:
    for part in PARTS:
        if part.startswith("head.output"):
            yield f"{part}.bias"
            yield f"{part}.weight"
        for name in names:
            if name.startswith(f"{part}.") and name.endswith("conv.weight"):
                yield from (name.removesuffix("conv.weight") + tensor for tensor in UNIT)
