"""An export's check against PyTorch. Each function returns a sentence, or refuses the export."""

import cv2
import numpy as np

from yoloformer.inference.backends import Backend, OnnxBackend
from yoloformer.inference.nms import select
from yoloformer.model.spec import ModelSpec
from yoloformer.support.errors import UserError

TOLERANCE = 0.002
HALF_TOLERANCE = 0.1
CHECKED_DETECTIONS = 50


def probes(spec: ModelSpec) -> list[np.ndarray]:
    """A batch of two at the trained size, one of them blank, and an image of another shape."""
    size = spec.image_size
    multiple = spec.architecture.backbone.size_multiple
    blotches = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    square = cv2.resize(blotches, (size, size), interpolation=cv2.INTER_CUBIC)
    wide = cv2.resize(blotches, (5 * multiple, 3 * multiple), interpolation=cv2.INTER_CUBIC)
    return [np.stack([square, np.zeros_like(square)]), wide[None]]


def check_outputs(reference: Backend, exported: Backend, half: bool) -> str:
    """Errors are shares of each box's size and of the best score, so that they count even if nothing is found."""
    errors = []
    for canvases in probes(reference.spec):
        (boxes, scores) = reference(canvases)
        (their_boxes, their_scores) = exported(canvases)
        sides = (boxes[..., 2:] - boxes[..., :2]).amax(2, keepdim=True).clamp(min=8)
        errors += [((their_boxes - boxes).abs() / sides).max(), (their_scores - scores).abs().max() / scores.max()]
    worst = float(np.max(errors))
    if not worst <= (HALF_TOLERANCE if half else TOLERANCE):  # so written that a NaN fails
        remedy = "Export it without --half." if half else "Upgrade the export libraries, or try the other format."
        raise UserError(f"The export's outputs differ from PyTorch's by {worst:.2%}, so it was not saved. {remedy}")
    return f"Its boxes and scores are within {worst:.4%} of PyTorch's."


def check_nms(exported: OnnxBackend) -> str:
    canvases = probes(exported.spec)[1]
    boxes, scores = exported(canvases)
    ranked = scores.unique().flip(0)[:CHECKED_DETECTIONS]
    confidence = float(ranked[-2:].mean())  # between two scores, where > and >= agree
    ((_, ours, _),) = select(boxes, scores, confidence, exported.spec.nms_iou, scores.numel())
    (theirs,) = exported.session.run(
        ["detections"], {"images": canvases, "confidence": np.array([confidence], np.float32)}
    )
    if sorted(theirs[:, 5]) != sorted(ours):
        raise UserError("The export's NMS keeps other boxes than PyTorch's, so it was not saved. Drop --nms.")
    return "Its NMS keeps the same boxes."
