"""Non-maximum suppression (NMS): from the score of every anchor and class to a short list of detections."""

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

MIN_CAP = 300
CANDIDATES_PER_DETECTION = 8


def detection_cap(max_boxes: int) -> int:
    """The most detections per image, for data whose fullest image has `most_boxes` objects."""
    return max(MIN_CAP, 2 * max_boxes)


def select(
    boxes: Tensor, scores: Tensor, confidence: float, nms_iou: float, cap: int
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each image's boxes, scores and labels after per-class NMS, best first.

    `boxes` is (images, anchors, 4) and `scores` is (images, anchors, classes). One box may be found as several classes.
    """
    classes = scores.shape[2]
    top, index = scores.flatten(1).topk(min(cap * CANDIDATES_PER_DETECTION, scores[0].numel()), 1, sorted=False)
    candidates = boxes.gather(1, (index // classes).unsqueeze(2).expand(-1, -1, 4))
    device = boxes.device if boxes.is_cuda else "cpu"  # NMS runs where the boxes are, except on MPS
    selected = []
    for box, score, label in zip(candidates.to(device), top.to(device), (index % classes).to(device), strict=True):
        likely = torch.nonzero(score >= confidence).squeeze(1)
        kept = likely[batched_nms(box[likely], score[likely], label[likely], nms_iou)[:cap]]
        rows = torch.column_stack([box, score, label])[kept].double().cpu().numpy()  # one transfer
        selected.append((rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64)))
    return selected
