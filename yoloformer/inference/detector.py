"""A trained network with its pre- and post-processing."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from yoloformer.data.boxes import area
from yoloformer.devices import find_device
from yoloformer.inference.detections import DISPLAY_CONFIDENCE, Detections
from yoloformer.inference.letterbox import letterbox
from yoloformer.inference.nms import detection_cap, select
from yoloformer.model.network import YoloFormer
from yoloformer.model.weights import load_network
from yoloformer.storage import Location


class Detector:
    def __init__(self, network: YoloFormer) -> None:
        self.network, self.blueprint = network, network.blueprint

    @classmethod
    def load(cls, model: str | Path | Location, device: str = "auto") -> "Detector":
        """`model` is a run or a weights file."""
        return cls(load_network(Location.of(model)).to(find_device(device)))

    @property
    def batch_size(self) -> int:
        """Large enough to fill a GPU; on a CPU, small enough to stay in its caches."""
        return 4 if self.network.head.anchors.is_cpu else 32

    @torch.inference_mode()
    def detect(
        self, pictures: Sequence[np.ndarray], confidence: float = DISPLAY_CONFIDENCE, most_boxes: int = 0
    ) -> list[Detections]:
        """One batch of (height, width, 3) RGB arrays. `most_boxes` raises the cap for data fuller than training's."""
        blueprint = self.blueprint
        canvases, fits = zip(*(letterbox(pixels, blueprint.image_size) for pixels in pictures), strict=True)
        predictions = self.network(torch.from_numpy(np.stack(canvases)).to(self.network.head.anchors.device))
        scores = predictions.objectness.sigmoid().unsqueeze(2) * predictions.classes.sigmoid()
        cap = detection_cap(max(most_boxes, blueprint.most_boxes))
        results = []
        for fit, (boxes, score, labels) in zip(
            fits, select(predictions.boxes, scores, confidence, blueprint.nms_iou, cap), strict=True
        ):
            found = Detections(fit.to_image(boxes), score, labels, blueprint.classes, fit.width, fit.height)
            results.append(found.where(area(found.boxes) > 0))  # not those in the padding
        return results
