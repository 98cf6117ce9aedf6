"""`yoloformer.export`."""

from dataclasses import dataclass
from typing import Literal

from yoloformer.api.calls import Place, public_call
from yoloformer.dataset.reader import Dataset
from yoloformer.model.files import EXPORT_SUFFIXES, export_format, openvino_weights, weights_file
from yoloformer.support.errors import UserError
from yoloformer.support.extras import optional
from yoloformer.support.outputs import require_writable
from yoloformer.support.results import Stored
from yoloformer.support.storage import Location
from yoloformer.support.terminal import Block, say, short

Files = dict[Location, bytes]


@dataclass(frozen=True, repr=False)
class Export(Stored):
    location: Location
    """The .onnx or .xml file."""
    format: str
    size: int
    """In bytes, with OpenVINO's .bin file."""
    checks: list[str]
    """How it compared with PyTorch."""

    def summary(self) -> list[Block]:
        return [*self.checks, f"Wrote {short(self.location)} ({self.size / 1e6:.1f} MB)"]


@public_call
def export(
    model: Place,
    *,
    format: Literal["onnx", "openvino"],
    out: Place,
    half: bool = False,
    nms: bool = False,
    int8: Place | None = None,
) -> Export:
    """Converts a run or a weights file, and saves the result only if it agrees with PyTorch.

    `out` is a .onnx or .xml file, or a folder for one. `nms` adds NMS to an ONNX graph. `int8` is a dataset on which
    an OpenVINO export is calibrated.
    """
    weights = weights_file(Location.of(model))
    file = _target(Location.of(out), format)
    if int8 and (format != "openvino" or half):
        raise UserError("--int8 needs --format openvino, and goes without --half.")
    if nms and format != "onnx":
        raise UserError("--nms needs --format onnx.")
    calibration = Dataset.open(int8) if int8 else None
    for library in ("onnx", "onnxscript", "onnxruntime" if format == "onnx" else "openvino"):
        optional(library, format)
    claimed = [file] if format == "onnx" else [file, openvino_weights(file)]
    require_writable(file.parent, "export", lambda: _is_an_export(file), claimed)

    say(f"Converting {short(weights)}")
    if format == "onnx":
        files, checks = _as_onnx(weights, file, half, nms)
    else:
        files, checks = _as_openvino(weights, file, half, calibration)
    for target, content in files.items():
        target.write_bytes(content)
    return Export(file, format, sum(map(len, files.values())), checks)


def _target(out: Location, format: str) -> Location:
    suffix = EXPORT_SUFFIXES[format]
    if export_format(out) == format:
        return out
    if export_format(out) or out.is_file():
        raise UserError(f"--out {out} does not suit --format {format}. Give a {suffix} file or a folder.")
    return out / f"model{suffix}"


# These import PyTorch, which takes seconds, only once every mistake that can be found without it has been.


def _is_an_export(file: Location) -> bool:
    from yoloformer.inference.backends import load_backend

    try:
        load_backend(file, "cpu")
    except UserError:
        return False
    return True


def _as_onnx(weights: Location, file: Location, half: bool, nms: bool) -> tuple[Files, list[str]]:
    from yoloformer.inference.backends import OnnxBackend, TorchBackend
    from yoloformer.inference.export.check import check_nms, check_outputs
    from yoloformer.inference.export.to_onnx import to_onnx
    from yoloformer.model.weights import load_network

    network = load_network(weights)
    graph = to_onnx(network, half, nms).SerializeToString()
    exported = OnnxBackend(graph, file, "cpu")
    checks = [check_outputs(TorchBackend(network), exported, half)]
    if nms:
        checks.append(check_nms(exported))
    return {file: graph}, checks


def _as_openvino(weights: Location, file: Location, half: bool, calibration: Dataset | None) -> tuple[Files, list[str]]:
    from yoloformer.evaluation.quantization import check_score
    from yoloformer.inference.backends import OpenVinoBackend, TorchBackend
    from yoloformer.inference.export.check import check_outputs
    from yoloformer.inference.export.to_onnx import to_onnx
    from yoloformer.inference.export.to_openvino import to_openvino
    from yoloformer.model.weights import load_network

    network = load_network(weights)
    xml, tensors = to_openvino(to_onnx(network, for_openvino=True), half, calibration, network.spec.image_size)
    reference = TorchBackend(network)
    exported = OpenVinoBackend(xml, tensors, file)
    check = check_score(reference, exported, calibration) if calibration else check_outputs(reference, exported, half)
    return {openvino_weights(file): tensors, file: xml}, [check]
