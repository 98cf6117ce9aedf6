"""YOLO-Former: YOLOv4 with convolutional self-attention."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yoloformer.errors import UserError
    from yoloformer.inference.detections import Detection, Detections
    from yoloformer.inference.detector import Detector

__all__ = ["Detection", "Detections", "Detector", "UserError"]
__version__ = "0.1.0"

# No dependency phones home unless the user opts in.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Huge pages spare PyTorch most of its page faults on a CPU.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> Any:
    """On first use, since the command line must answer before PyTorch could be imported."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Detector": "inference.detector", "UserError": "errors"}.get(name, "inference.detections")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
