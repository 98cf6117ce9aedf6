"""Finding a model's file. This needs no PyTorch, so a wrong path is refused at once."""

from yoloformer.errors import UserError
from yoloformer.storage import Location

WEIGHTS_NAME = "model.safetensors"
EXPORT_SUFFIXES = {"onnx": ".onnx", "openvino": ".xml"}


def model_file(model: Location) -> Location:
    """`model` itself if it is a file, or else the weights of a run or the export in a folder."""
    files = (model / name for name in (".", WEIGHTS_NAME, *(f"model{suffix}" for suffix in EXPORT_SUFFIXES.values())))
    if file := next((file for file in files if file.is_file()), None):
        return file
    raise UserError(f"There is no model at {model}. Give the --out of `train` or `export`, or a .safetensors file.")


def export_format(file: Location) -> str | None:
    return next((name for name, suffix in EXPORT_SUFFIXES.items() if file.name.lower().endswith(suffix)), None)


def weights_file(model: Location) -> Location:
    if export_format(file := model_file(model)):
        raise UserError(f"{file} is an export. Give the run or the .safetensors file that it was made from.")
    return file
