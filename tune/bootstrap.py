"""A run's mAP50 on resampled test images, from its cached matches."""

import numpy as np
from scipy import sparse

from yoloformer.evaluation.match_file import SplitMatches

RESAMPLES = 200


def resampling_weights(images: int) -> np.ndarray:
    """(images, resamples): how often each image is drawn. Every run gets the same, which pairs them."""
    draws = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return np.ascontiguousarray(draws.T, np.float32)


def resampled_map(matches: SplitMatches, weights: np.ndarray) -> np.ndarray:
    """Area mAP50 under each column of `weights`. A class that a resample lacks keeps its mean over the others."""
    order = np.lexsort((-matches.scores, matches.labels))
    labels, hits, images = matches.labels[order], matches.hits[order], matches.images[order]
    precisions = []
    for label in np.unique(matches.wanted_labels):
        own = slice(*np.searchsorted(labels, [label, label + 1]))
        wanted = weights[matches.wanted_images[matches.wanted_labels == label]].sum(0)
        area = _area_in_boxes(hits[own], images[own], weights)
        present = wanted > 0
        precision = area / np.maximum(wanted, 1)
        precisions.append(np.where(present, precision, precision[present].mean()))
    return np.array(precisions, np.float64).mean(0) if precisions else np.zeros(weights.shape[1])


def _area_in_boxes(hits: np.ndarray, images: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Only the number of detections up to each hit matters, and one sparse product counts those for all resamples."""
    ends = np.flatnonzero(hits) + 1
    if not len(ends):
        return np.zeros(weights.shape[1])
    stretches = sparse.csr_array(
        (np.ones(ends[-1], np.float32), images[: ends[-1]], np.append(0, ends)), (len(ends), len(weights))
    )
    found = weights[images[hits]]
    precision = found.cumsum(0) / np.maximum((stretches @ weights).cumsum(0), 1)
    return (found * np.maximum.accumulate(precision[::-1])[::-1]).sum(0)
