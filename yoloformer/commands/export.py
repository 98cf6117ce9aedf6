"""`yoloformer export`."""

import argparse

from yoloformer.data.dataset import Dataset
from yoloformer.errors import UserError
from yoloformer.extras import optional
from yoloformer.model.files import EXPORT_SUFFIXES, export_format, weights_file
from yoloformer.storage import Location, require_lasting
from yoloformer.terminal import say, short, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run or a weights file")
    parser.add_argument("--format", required=True, choices=EXPORT_SUFFIXES)
    parser.add_argument("--out", required=True, metavar="PATH", help="a .onnx or .xml file, or a folder for it")
    parser.add_argument("--half", action="store_true", help="16-bit weights")
    parser.add_argument("--nms", action="store_true", help="ONNX: add NMS to the graph, as the output `detections`")
    parser.add_argument("--int8", metavar="DATASET", help="OpenVINO: 8 bits, calibrated on this dataset's train split")


def run(arguments: argparse.Namespace) -> None:
    model, file, kind = weights_file(Location.of(arguments.model)), _target(arguments), arguments.format
    if arguments.int8 and (kind != "openvino" or arguments.half):
        raise UserError("--int8 needs --format openvino, and goes without --half.")
    if arguments.nms and kind != "onnx":
        raise UserError("--nms needs --format onnx.")
    calibration = Dataset.open(arguments.int8) if arguments.int8 else None
    for library in ("onnx", "onnxscript", "onnxruntime" if kind == "onnx" else "openvino"):
        optional(library, kind)
    from yoloformer.export import check, to_onnx, to_openvino  # PyTorch takes seconds, so mistakes come first
    from yoloformer.inference import backends
    from yoloformer.model.weights import load_network

    if file.exists():
        try:
            backends.load_backend(file, "cpu")
        except UserError:
            raise UserError(f"{file} is not an earlier export, and would be overwritten. Give another --out.") from None
    elif kind == "openvino" and backends.openvino_weights(file).exists():
        raise UserError(f"{backends.openvino_weights(file)} would be overwritten. Give another --out.")
    reference = backends.TorchBackend(load_network(model))
    say(f"Converting {short(model)}")
    exported: backends.Backend
    if kind == "onnx":
        graph = to_onnx.to_onnx(reference.network, arguments.half, arguments.nms)
        files = {file: graph.SerializeToString()}
        exported = backends.OnnxBackend(files[file], file, "cpu")
    else:
        graph = to_onnx.to_onnx(reference.network, for_openvino=True)
        xml, weights = to_openvino.to_openvino(graph, arguments.half, calibration, reference.blueprint.image_size)
        files, exported = (
            {backends.openvino_weights(file): weights, file: xml},
            backends.OpenVinoBackend(xml, weights, file),
        )
    say(
        check.check_score(reference, exported, calibration)
        if calibration
        else check.check_outputs(reference, exported, arguments.half)
    )
    if arguments.nms and isinstance(exported, backends.OnnxBackend):
        say(check.check_nms(exported))
    for target, content in files.items():
        target.write_bytes(content)
    say(f"Wrote {short(file)} ({sum(map(len, files.values())) / 1e6:.1f} MB)")
    suggest("predict", file, "IMAGES", "--out", "predictions")


def _target(arguments: argparse.Namespace) -> Location:
    out, suffix = Location.of(arguments.out), EXPORT_SUFFIXES[arguments.format]
    require_lasting(out, "--out")
    if export_format(out) == arguments.format:
        return out
    if export_format(out) or out.is_file():
        raise UserError(f"--out {out} does not suit --format {arguments.format}. Give a {suffix} file or a folder.")
    return out / f"model{suffix}"
