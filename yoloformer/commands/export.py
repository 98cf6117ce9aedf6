"""`yoloformer export`."""

import argparse

from yoloformer.api.export import export
from yoloformer.commands.flags import keywords
from yoloformer.support.terminal import say, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run or a weights file")
    parser.add_argument("--format", required=True, metavar="onnx|openvino")
    parser.add_argument("--out", required=True, metavar="PATH", help="a .onnx or .xml file, or a folder for it")
    parser.add_argument("--half", action="store_true", help="16-bit weights")
    parser.add_argument("--nms", action="store_true", help="ONNX: add NMS to the graph, as the output `detections`")
    parser.add_argument("--int8", metavar="DATASET", help="OpenVINO: 8 bits, calibrated on this dataset's train split")


def run(arguments: argparse.Namespace) -> None:
    exported = export(**keywords(arguments))
    say(*exported.summary())
    suggest("predict", exported.location, "IMAGES", "--out", "predictions")
