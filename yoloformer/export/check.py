"""An export's check against PyTorch. Each function returns a sentence, or refuses the export."""

from itertools import chain, islice

import cv2
import numpy as np

from yoloformer.data.dataset import Dataset
from yoloformer.errors import UserError
from yoloformer.evaluation import voc
from yoloformer.evaluation.scoring import detect_rows
from yoloformer.inference.backends import Backend, OnnxBackend
from yoloformer.inference.detector import Detector
from yoloformer.inference.nms import select

TOLERANCE = {False: 0.002, True: 0.1}  # by whether the export is in half precision
SCORED_IMAGES, LARGEST_LOSS = 200, 0.05
CHECKED_DETECTIONS = 50


def probes(size: int) -> list[np.ndarray]:
    """A batch of two at the trained size, one of them blank, and an image of another shape."""
    blotches = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    square, wide = (cv2.resize(blotches, shape, interpolation=cv2.INTER_CUBIC) for shape in ((size, size), (160, 96)))
    return [np.stack([square, np.zeros_like(square)]), wide[None]]


def check_outputs(reference: Backend, exported: Backend, half: bool) -> str:
    """Errors are shares of each box's size and of the best score, so that they count even if nothing is found."""
    errors = []
    for canvases in probes(reference.blueprint.image_size):
        (boxes, scores), (their_boxes, their_scores) = reference(canvases), exported(canvases)
        sides = (boxes[..., 2:] - boxes[..., :2]).amax(2, keepdim=True).clamp(min=8)
        errors += [((their_boxes - boxes).abs() / sides).max(), (their_scores - scores).abs().max() / scores.max()]
    if not (worst := float(np.max(errors))) <= TOLERANCE[half]:
        remedy = "Export it without --half." if half else "Upgrade the export libraries, or try the other format."
        raise UserError(f"The export's outputs differ from PyTorch's by {worst:.2%}, so it was not saved. {remedy}")
    return f"Its boxes and scores are within {worst:.4%} of PyTorch's."


def check_nms(exported: OnnxBackend) -> str:
    canvases = probes(exported.blueprint.image_size)[1]
    boxes, scores = exported(canvases)
    ranked = scores.unique().flip(0)[:CHECKED_DETECTIONS]
    confidence = float(ranked[-2:].mean())  # between two scores, where > and >= agree
    ((_, ours, _),) = select(boxes, scores, confidence, exported.blueprint.nms_iou, scores.numel())
    (theirs,) = exported.session.run(
        ["detections"], {"images": canvases, "confidence": np.array([confidence], np.float32)}
    )
    if sorted(theirs[:, 5]) != sorted(ours):
        raise UserError("The export's NMS keeps other boxes than PyTorch's, so it was not saved. Drop --nms.")
    return "Its NMS keeps the same boxes."


def check_score(reference: Backend, exported: Backend, dataset: Dataset) -> str:
    """On val, filled up from train: a handful of images would refuse an export by chance."""
    rows, manifest = list(islice(chain(dataset.rows("val"), dataset.rows("train")), SCORED_IMAGES)), dataset.manifest
    before, after = (
        voc.score_matches(
            [voc.match(*pair) for pair in detect_rows(Detector(backend), rows, manifest)], manifest.classes
        ).voc
        for backend in (reference, exported)
    )
    sentence = f"On {len(rows)} images its mAP50 is {after:.4f}, and PyTorch's is {before:.4f}."
    if not before:
        raise UserError(f"The model finds nothing in {dataset.location}. Give --int8 data like that it was trained on.")
    if before - after > LARGEST_LOSS:
        raise UserError(f"{sentence} It was not saved. Export it without --int8.")
    return sentence
