"""What MLflow loads for a logged model. It needs nothing of MLflow's."""

from typing import Any

from yoloformer.inference.detections import DISPLAY_CONFIDENCE
from yoloformer.inference.detector import Detector
from yoloformer.support.errors import UserError


class ServedDetector:
    def __init__(self, weights: str) -> None:
        self.detector = Detector.load(weights)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """`model_input` is a data frame whose `image` column holds image files. Returns a row for each."""
        files = list(model_input["image"])
        if not all(isinstance(file, bytes) for file in files):  # a path would let a client read the server's files
            raise UserError("Each image must be the bytes of a file: base64 in a request.")
        detections = self.detector.stream(files, (params or {}).get("confidence", DISPLAY_CONFIDENCE))
        return [{key: value for key, value in one.as_json().items() if key != "image"} for one in detections]


def _load_pyfunc(path: str) -> ServedDetector:
    return ServedDetector(path)
