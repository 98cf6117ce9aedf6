"""The paper's Table II on this CPU: milliseconds for one image through each `paper`-size network and back end.

The weights are random, which does not change the time. Name attention settings to run only those.
"""

import copy
import sys

import numpy as np
import torch
from torch import nn

from benchmarks.common import medians_in_turns, sample, workspace, yoloformer
from benchmarks.step import with_stock_layers
from tests.box_by_box import box_by_box
from yoloformer.dataset.classes import VOC_CLASSES
from yoloformer.dataset.reader import Dataset
from yoloformer.inference.backends import OnnxBackend, OpenVinoBackend, TorchBackend, torch_backend
from yoloformer.inference.export import to_onnx, to_openvino
from yoloformer.inference.letterbox import letterbox
from yoloformer.model.heads.yolo.anchors import darknet_anchors
from yoloformer.model.network import YoloFormer
from yoloformer.model.sizes import PRESETS
from yoloformer.model.spec import ModelSpec
from yoloformer.recipes import load_config
from yoloformer.support.images import decode_stored
from yoloformer.support.storage import Location

SIZES = (320, 416, 512)
ROUNDS = 3
CALIBRATION_SIZE = 64  # its ranges do not change the time either


def random_network(attention: str, photos: np.ndarray) -> YoloFormer:
    """No branch is zero, or an exporter could drop it; and the norms have seen data, or values would vanish."""
    model = load_config("paper", {"model.attention": attention}).model
    network = YoloFormer(
        ModelSpec(
            model=model,
            architecture=PRESETS.architecture(model),
            classes=VOC_CLASSES,
            anchors=darknet_anchors(512).tolist(),
            image_size=512,
        )
    )
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
        for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.momentum = 1
        network(torch.from_numpy(photos))
    return network.eval()


def main() -> None:
    with workspace() as folder:
        yoloformer("prepare", sample("voc-sample"), "--out", folder / "data", "--mosaics", 0)
        dataset = Dataset.open(folder / "data")
        name = Location.of("model")
        photos = [decode_stored(row.image) for row in dataset.rows("val")]
        to_openvino.CALIBRATION_IMAGES = 4
        for attention in sys.argv[1:] or ("none", *PRESETS.gates):
            network = random_network(attention, np.stack([letterbox(photo, 96)[0] for photo in photos]))
            graph = to_onnx.to_onnx(network, for_openvino=True)
            backends = {
                "box by box": TorchBackend(with_stock_layers(box_by_box(network))),
                "PyTorch": torch_backend(copy.deepcopy(network)),
                "ONNX Runtime": OnnxBackend(to_onnx.to_onnx(network).SerializeToString(), name, "cpu"),
                "OpenVINO": OpenVinoBackend(*to_openvino.to_openvino(graph, False, None, 0), name),
                "INT8": OpenVinoBackend(*to_openvino.to_openvino(graph, False, dataset, CALIBRATION_SIZE), name),
            }
            for size in SIZES:
                canvas = letterbox(photos[0], size)[0][None]
                calls = {key: lambda _, backend=backend, x=canvas: backend(x) for key, backend in backends.items()}
                medians = {key: 1000 * seconds for key, seconds in medians_in_turns(calls, ROUNDS).items()}
                cells = (f"{key} {ms:.0f} ({medians['box by box'] / ms:.1f}x)" for key, ms in medians.items())
                print(f"{attention:4} {size}  {'  '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
