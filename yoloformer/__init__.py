"""YOLO-Former: YOLOv4 with convolutional self-attention."""

import os

__version__ = "0.1.0"

# No dependency phones home unless the user opts in.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
# Huge pages spare PyTorch most of its page faults on a CPU.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
