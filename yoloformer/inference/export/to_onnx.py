"""A network as an ONNX graph, for any batch and any size."""

import copy
import logging
import warnings

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from yoloformer.inference.backends import OUTPUTS
from yoloformer.inference.detections import DISPLAY_CONFIDENCE
from yoloformer.inference.folding import fold_norms
from yoloformer.inference.nms import detection_cap
from yoloformer.model.metadata import METADATA_KEY, spec_to_metadata
from yoloformer.model.network import YoloFormer
from yoloformer.model.spec import ModelSpec
from yoloformer.support.images import PADDING_GREY
from yoloformer.support.process_state import log_level

OPSET = 18
AXES = {"images": ("batch", "height", "width"), "boxes": ("batch", "anchors"), "scores": ("batch", "anchors")}
PREPROCESSING = (
    f"uint8 RGB of shape (batch, height, width, 3). Scale the image until its longer side is image_size, and centre "
    f"it on a square of grey {PADDING_GREY}. Height and width must be multiples of {{multiple}}."
)
NMS_GRAPH = """
nms (float[batch, anchors, 4] boxes, float[batch, anchors, classes] scores, float[1] confidence = {{{confidence}}})
    => (float[found, 7] detections)
    <int64[1] nms_cap = {{{cap}}}, float[1] nms_iou = {{{iou}}}, int64[2] nms_box_at = {{0, 2}},
     int64[1] nms_image_at = {{0}}, int64[1] nms_label_at = {{1}}>
{{
    nms_by_class = Transpose <perm = [0, 2, 1]> (scores)
    nms_kept = NonMaxSuppression (boxes, nms_by_class, nms_cap, nms_iou, confidence)
    nms_rows = Gather <axis = 1> (nms_kept, nms_box_at)
    nms_boxes = GatherND (boxes, nms_rows)
    nms_flat_scores = GatherND (nms_by_class, nms_kept)
    nms_scores = Unsqueeze (nms_flat_scores, nms_label_at)
    nms_numbers = Cast <to = 1> (nms_kept)
    nms_images = Gather <axis = 1> (nms_numbers, nms_image_at)
    nms_labels = Gather <axis = 1> (nms_numbers, nms_label_at)
    detections = Concat <axis = 1> (nms_images, nms_boxes, nms_scores, nms_labels)
}}
"""


class Exported(nn.Module):
    def __init__(self, network: YoloFormer) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.predict(images)


def to_onnx(network: YoloFormer, half: bool = False, nms: bool = False, for_openvino: bool = False) -> onnx.ModelProto:
    """In half precision the boxes are still decoded in float32, which large images need."""
    # OpenVINO fuses the stock Mish into its convolutions.
    folded = fold_norms(copy.deepcopy(network), sigmoid_mish=not (half or for_openvino))
    if half:
        folded.halve_layers()
    multiple = network.backbone.spec.size_multiple
    with log_level("torch.onnx", logging.ERROR), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Exported(folded).eval(),
            (torch.zeros(2, 3 * multiple, 4 * multiple, 3, dtype=torch.uint8),),
            input_names=["images"],
            output_names=OUTPUTS,
            dynamic_shapes=[{0: Dim("batch"), 1: multiple * Dim("h"), 2: multiple * Dim("w")}],
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    model = program.model_proto
    for tensor in (*model.graph.input, *model.graph.output):
        for axis, name in zip(tensor.type.tensor_type.shape.dim, AXES[tensor.name], strict=False):
            axis.dim_param = name
    del model.graph.value_info[:]
    for part in (model.graph, *model.graph.node):  # the exporter's notes hold paths of this machine
        del part.metadata_props[:]
    if nms:
        _append_nms(model.graph, network.spec)
    metadata = spec_to_metadata(network.spec, preprocessing=PREPROCESSING.format(multiple=multiple))
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata})
    return model


def _append_nms(graph: onnx.GraphProto, spec: ModelSpec) -> None:
    iou = np.format_float_positional(spec.nms_iou, trim="0")
    cap = detection_cap(spec.max_boxes)
    tail = onnx.parser.parse_graph(NMS_GRAPH.format(confidence=DISPLAY_CONFIDENCE, cap=cap, iou=iou))
    graph.node.extend(tail.node)
    graph.initializer.extend(tail.initializer)
    graph.input.append(tail.input[-1])
    graph.output.extend(tail.output)
