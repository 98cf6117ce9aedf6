"""Finding near copies: video frames, re-saved files, and Roboflow's augmented copies."""

import re
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

MOST_DIFFERING_BITS = 7
BANDS, BAND_BITS = 4, 16
MOST_NEIGHBOURS = 48
ROBOFLOW_COPY = re.compile(r"([^/]*)/(?:.*/)?([^/]+)\.rf\.[0-9a-zA-Z]+\.\w+$")
MIRROR = np.array([1, -1] * 4, np.float32)  # mirroring an image negates its odd horizontal frequencies


def perceptual_hashes(pixels: np.ndarray) -> tuple[int, int]:
    """The signs of the image's 64 lowest frequencies, and those of its mirror image."""
    grey = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (32, 32), interpolation=cv2.INTER_AREA)
    low = cv2.dct(grey.astype(np.float32))[:8, :8]
    plain, mirrored = np.packbits(np.stack([low, low * MIRROR]) > 0).view("<u8").tolist()
    return plain, mirrored


def group_near_copies(keys: Sequence[str], hashes: np.ndarray) -> np.ndarray:
    """A group number per image; chains of near copies share one. `hashes` is (images, 2) uint64."""
    groups = np.arange(len(keys))
    first_of_name: dict[tuple[str, ...], int] = {}
    matches = ((index, ROBOFLOW_COPY.match(key)) for index, key in enumerate(keys))
    named = [(index, first_of_name.setdefault(match.groups(), index)) for index, match in matches if match]
    _join(groups, *np.array(named, int).reshape(-1, 2).T)
    distinct, first, inverse = np.unique(hashes.ravel(), return_index=True, return_inverse=True)
    owner = first // 2
    _join(groups, np.arange(hashes.size) // 2, owner[inverse])
    for a, b in _close_pairs(distinct):
        _join(groups, owner[a], owner[b])
    return groups


def _close_pairs(hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Two hashes that differ in at most 7 bits have a quarter that differs in at most one.

    So for each quarter, less each one of its bits, only hashes that agree there are compared. In a crowded
    bucket each meets only its next few, which keeps the time linear and still chains a long video together.
    """
    for band in range(BANDS):
        quarter = (hashes >> np.uint64(band * BAND_BITS)).astype(np.uint16)
        for bit in range(BAND_BITS):
            bucket = quarter & np.uint16(0xFFFF ^ 1 << bit)
            order = np.argsort(bucket, kind="stable")
            bucket, ordered = bucket[order], hashes[order]
            for step in range(1, MOST_NEIGHBOURS):
                if not (bucket[step:] == bucket[:-step]).any():
                    break
                close = np.flatnonzero(np.bitwise_count(ordered[step:] ^ ordered[:-step]) <= MOST_DIFFERING_BITS)
                yield order[close], order[close + step]


def _join(groups: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Union-find on arrays. Every image ends up pointing at the lowest index of its group."""
    while (apart := groups[a] != groups[b]).any():
        first, second = groups[a[apart]], groups[b[apart]]
        np.minimum.at(groups, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(roots := groups[groups], groups):
            groups[:] = roots
