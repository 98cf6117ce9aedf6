"""Anchor boxes: darknet's, and ones fitted to a dataset."""

import numpy as np

DARKNET_AT_512 = ((12, 16), (19, 36), (40, 28), (36, 75), (76, 55), (72, 146), (142, 110), (192, 243), (459, 401))
KMEANS_SAMPLE = 10_000
KMEANS_ROUNDS = 30


def darknet_anchors(image_size: int) -> np.ndarray:
    return np.array(DARKNET_AT_512) * image_size / 512


def shape_iou(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """(sizes, anchors) IoU of widths and heights that share a centre."""
    overlap = np.minimum(sizes[:, None], anchors).prod(2)
    return overlap / (sizes.prod(1)[:, None] + anchors.prod(1) - overlap)


def kmeans_anchors(sizes: np.ndarray, image_size: int) -> np.ndarray:
    """Nine anchors, smallest first, by k-means under IoU distance (YOLOv2; Redmon and Farhadi, 2017).

    `sizes` is (boxes, 2) in input pixels. The result depends on the data alone, so that runs with different seeds
    share their anchors.
    """
    if not len(sizes):
        return darknet_anchors(image_size)
    rng = np.random.default_rng(0)
    # Sizes as augmentation will vary them. This also spreads fewer distinct boxes than there are anchors.
    sample = np.maximum(rng.choice(sizes, KMEANS_SAMPLE), 2) * rng.uniform(0.7, 1.3, (KMEANS_SAMPLE, 1))
    sample = sample[np.argsort(sample.prod(1))]
    anchors = np.array([np.median(part, 0) for part in np.array_split(sample, len(DARKNET_AT_512))])
    for _ in range(KMEANS_ROUNDS):
        owner = shape_iou(sample, anchors).argmax(1)
        for index in np.unique(owner):
            anchors[index] = np.median(sample[owner == index], 0)
    return anchors[np.argsort(anchors.prod(1))].round(2)
