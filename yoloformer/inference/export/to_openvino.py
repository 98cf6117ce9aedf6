"""An ONNX graph as OpenVINO's IR, in float or calibrated to INT8."""

import logging
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

import onnx

from yoloformer.dataset.reader import Dataset
from yoloformer.inference.letterbox import letterbox
from yoloformer.model.metadata import METADATA_KEY
from yoloformer.support.errors import UserError
from yoloformer.support.extras import optional
from yoloformer.support.images import decode_stored
from yoloformer.support.process_state import log_level

CALIBRATION_IMAGES = 128
FIRST_FLOAT_CONVOLUTIONS = 3


def to_openvino(graph: onnx.ModelProto, half: bool, calibration: Dataset | None, size: int) -> tuple[bytes, bytes]:
    """The .xml and the .bin. `half` stores the weights in 16 bits."""
    openvino = optional("openvino", "openvino")
    model = openvino.Core().read_model(graph.SerializeToString())
    if calibration:
        model = _quantized(model, calibration, size)
    model.set_rt_info(next(entry.value for entry in graph.metadata_props if entry.key == METADATA_KEY), METADATA_KEY)
    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(model, f"{folder}/model.xml", compress_to_fp16=half)
        return Path(folder, "model.xml").read_bytes(), Path(folder, "model.bin").read_bytes()


def _quantized(model: Any, dataset: Dataset, size: int) -> Any:
    nncf = optional("nncf", "openvino")
    if not dataset.size("train"):
        raise UserError(f"--int8 calibrates on training images, and {dataset.location} has none.")
    rows = islice(dataset.rows("train"), CALIBRATION_IMAGES)
    canvases = [letterbox(decode_stored(row.image), size)[0][None] for row in rows]
    with log_level("nncf", logging.ERROR), redirect_stdout(StringIO()):  # its progress bars
        return nncf.quantize(
            model,
            nncf.Dataset(canvases),
            subset_size=len(canvases),
            preset=nncf.QuantizationPreset.MIXED,
            ignored_scope=nncf.IgnoredScope(names=_first_layers(model) + _decoding(model), validate=False),
        )


def _first_layers(model: Any) -> list[str]:
    """They have few channels of very different ranges, and cause more of the error than any others."""
    nodes = [node for node in model.get_ordered_ops() if node.get_type_name() != "Constant"]
    convolutions = [index for index, node in enumerate(nodes) if node.get_type_name().endswith("Convolution")]
    return [node.get_friendly_name() for node in nodes[: convolutions[FIRST_FLOAT_CONVOLUTIONS]]]


def _decoding(model: Any) -> list[str]:
    """The decoding of boxes and scores, which eight bits would ruin: all that lies after the last convolutions."""
    names = set()
    pending = list(model.get_results())
    while pending:
        node = pending.pop()
        if node.get_friendly_name() not in names and node.get_type_name() not in ("Convolution", "ShapeOf"):
            names.add(node.get_friendly_name())
            pending += [value.get_node() for value in node.input_values()]
    return sorted(names)
