"""A run's mAP50 on resampled test images, from its cached matches."""

import numpy as np
from scipy import sparse

from yoloformer.evaluation.match_file import SplitMatches
from yoloformer.evaluation.voc import precision_envelope

RESAMPLES = 200


def resampling_weights(images: int) -> np.ndarray:
    """(images, resamples): how often each image is drawn. Every run gets the same, which pairs them."""
    draws = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return np.ascontiguousarray(draws.T, np.float32)


def resampled_map(matches: SplitMatches, weights: np.ndarray) -> np.ndarray:
    """The bootstrap over images (Efron, 1979): area mAP50 under each column of `weights`, as a (resamples,) array.

    An image that is drawn n times counts n times, with its detections and its ground truth. A class that a resample
    lacks keeps its mean over the other resamples.
    """
    order = np.lexsort((-matches.scores, matches.labels))
    labels = matches.labels[order]
    true_positives = matches.true_positives[order]
    images = matches.images[order]
    precisions = []
    for label in np.unique(matches.target_labels):
        own = slice(*np.searchsorted(labels, [label, label + 1]))
        targets = weights[matches.target_images[matches.target_labels == label]].sum(0)
        area = _area_in_boxes(true_positives[own], images[own], weights)
        present = targets > 0
        precision = area / np.maximum(targets, 1)
        precisions.append(np.where(present, precision, precision[present].mean()))
    return np.array(precisions, np.float64).mean(0) if precisions else np.zeros(weights.shape[1])


def _area_in_boxes(true_positives: np.ndarray, images: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Only the number of detections up to each true positive matters, and one sparse product counts those."""
    ends = np.flatnonzero(true_positives) + 1
    if not len(ends):
        return np.zeros(weights.shape[1])
    stretches = sparse.csr_array(
        (np.ones(ends[-1], np.float32), images[: ends[-1]], np.append(0, ends)), (len(ends), len(weights))
    )
    recalled = weights[images[true_positives]]
    precision = recalled.cumsum(0) / np.maximum((stretches @ weights).cumsum(0), 1)
    return (recalled * precision_envelope(precision)).sum(0)
