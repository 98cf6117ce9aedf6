"""Libraries that only some users need."""

import importlib
from typing import Any

from yoloformer.support.errors import UserError

EXTRAS = {
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "openvino": ("onnx", "onnxscript", "openvino", "nncf"),
}


def optional(library: str, extra: str) -> Any:
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError:
        raise UserError(f"This needs {library}. Install it with: pip install {' '.join(EXTRAS[extra])}") from None
