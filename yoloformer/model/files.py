"""Finding a model's file. This needs no PyTorch, so a wrong path is refused at once."""

from yoloformer.config import ModelConfig
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location

WEIGHTS_NAME = "model.safetensors"
EXPORT_SUFFIXES = {"onnx": ".onnx", "openvino": ".xml"}
DARKNET_MODEL = ModelConfig(size="paper", attention="none", anchors="darknet", decoding="darknet")


def model_file(model: Location) -> Location:
    """`model` itself if it is a file, or else the weights of a run or the export in a folder."""
    exports = [model / f"model{suffix}" for suffix in EXPORT_SUFFIXES.values()]
    for file in (model, model / WEIGHTS_NAME, *exports):
        if file.is_file():
            return file
    raise UserError(f"There is no model at {model}. Give the --out of `train` or `export`, or a .safetensors file.")


def export_format(file: Location) -> str | None:
    return next((name for name, suffix in EXPORT_SUFFIXES.items() if file.name.lower().endswith(suffix)), None)


def openvino_weights(file: Location) -> Location:
    return file.parent / f"{file.name.rpartition('.')[0]}.bin"


def is_darknet(model: Location) -> bool:
    return model.name.endswith(".weights")


def weights_file(model: Location) -> Location:
    if export_format(file := model_file(model)):
        raise UserError(f"{file} is an export. Give the run or the .safetensors file that it was made from.")
    return file
