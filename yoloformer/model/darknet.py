"""Reading darknet's `yolov4.weights`: bare numbers, in the order of the layers in `yolov4.cfg`."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from yoloformer.config import ModelConfig
from yoloformer.errors import UserError
from yoloformer.model.anchors import darknet_anchors
from yoloformer.model.backbone import SIZES
from yoloformer.model.head import ANCHORS_PER_CELL
from yoloformer.model.network import Blueprint, YoloFormer
from yoloformer.storage import Location

SUFFIX = ".weights"
HEADER_NUMBERS = 5  # three of version, and a 64-bit count of the images seen
YOLOV4 = ModelConfig(size="paper", attention="none", anchors="darknet", decoding="darknet")
UNIT = ("norm.bias", "norm.weight", "norm.running_mean", "norm.running_var", "conv.weight")


def read_darknet(file: Location) -> tuple[Blueprint, dict[str, Tensor]]:
    """The file names no classes. Eighty are taken for COCO's, and any other number for unknown ones."""
    data = file.read_bytes()
    numbers = torch.from_numpy(np.frombuffer(data, "<f4", len(data) // 4).copy())[HEADER_NUMBERS:]
    per_class = ANCHORS_PER_CELL * sum(width + 1 for width in SIZES["paper"].output_widths)
    count, left_over = divmod(len(numbers) - sum(shape.numel() for shape in _shapes(["one"]).values()), per_class)
    if left_over or count < 0:
        raise UserError(f"{file} is truncated, or is not a full-size YOLOv4. Give darknet's yolov4.weights.")
    coco = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    classes = [name for name in coco if name != "N/A"]
    if count + 1 != len(classes):
        classes = [f"darknet class {number}" for number in range(count + 1)]
    shapes = _shapes(classes)
    parts = numbers.split([shape.numel() for shape in shapes.values()])
    return _blueprint(classes), {
        name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def _blueprint(classes: list[str]) -> Blueprint:
    return Blueprint(model=YOLOV4, classes=classes, anchors=darknet_anchors(512).tolist(), image_size=512)


def _shapes(classes: list[str]) -> dict[str, torch.Size]:
    with torch.device("meta"):
        tensors = YoloFormer(_blueprint(classes)).state_dict()
    return {name: tensors[name].shape for name in _names_in_file_order(list(tensors))}


def _names_in_file_order(names: list[str]) -> Iterator[str]:
    """Each part's units already stand in darknet's order, but darknet puts the heads between the parts."""
    parts = ("backbone", "neck.pooling", "neck.down_to_middle", "neck.down_to_fine", "head.hidden.0", "head.output.0")
    parts_after = ("neck.up_to_middle", "head.hidden.1", "head.output.1", "neck.up_to_coarse", "head.hidden.2")
    for part in (*parts, *parts_after, "head.output.2"):
        if part.startswith("head.output"):
            yield from (f"{part}.bias", f"{part}.weight")
        for name in (name for name in names if name.startswith(f"{part}.") and name.endswith(UNIT[-1])):
            yield from (name.removesuffix(UNIT[-1]) + tensor for tensor in UNIT)
