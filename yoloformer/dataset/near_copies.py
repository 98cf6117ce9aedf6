"""Finding near copies: video frames, re-saved files, and Roboflow's augmented copies."""

import re
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

MAX_DIFFERING_BITS = 7
BANDS = 4
BAND_BITS = 16
MAX_NEIGHBOURS = 48
ROBOFLOW_COPY = re.compile(r"([^/]*)/(?:.*/)?([^/]+)\.rf\.[0-9a-zA-Z]+\.\w+$")
MIRROR = np.array([1, -1] * 4, np.float32)  # mirroring an image negates its odd horizontal frequencies


def perceptual_hashes(pixels: np.ndarray) -> tuple[int, int]:
    """The DCT perceptual hash (pHash; Zauner, 2010) of an RGB image, and that of its mirror image.

    Each is 64 bits: the signs of the lowest 8x8 frequencies, which re-encoding and resizing leave much as they are.
    """
    grey = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (32, 32), interpolation=cv2.INTER_AREA)
    low = cv2.dct(grey.astype(np.float32))[:8, :8]
    plain, mirrored = np.packbits(np.stack([low, low * MIRROR]) > 0).view("<u8").tolist()
    return plain, mirrored


def group_near_copies(keys: Sequence[str], hashes: np.ndarray) -> np.ndarray:
    """Near-duplicate clustering: a group number for each image, from its key and its (images, 2) uint64 hashes.

    Two images are joined if any of their hashes are within `MAX_DIFFERING_BITS` in Hamming distance, or if Roboflow's
    names give them one origin. Groups are the connected components, so a chain of video frames is one group.
    """
    groups = np.arange(len(keys))
    first_of_name: dict[tuple[str, ...], int] = {}
    first_namesake = np.arange(len(keys))
    for index, key in enumerate(keys):
        if match := ROBOFLOW_COPY.match(key):
            first_namesake[index] = first_of_name.setdefault(match.groups(), index)
    _join(groups, np.arange(len(keys)), first_namesake)
    distinct, first, inverse = np.unique(hashes.ravel(), return_index=True, return_inverse=True)
    owner = first // 2
    _join(groups, np.arange(hashes.size) // 2, owner[inverse])
    for a, b in _close_pairs(distinct):
        _join(groups, owner[a], owner[b])
    return groups


def _close_pairs(hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Multi-index hashing (Norouzi et al., 2012): pairs of index arrays of hashes that are close.

    Two hashes that differ in at most 7 bits have a quarter that differs in at most one. So for each quarter, less each
    one of its bits, only hashes that agree there are compared. In a crowded bucket each meets only its next few, which
    keeps the time linear and still chains a long video together.
    """
    for band in range(BANDS):
        quarter = (hashes >> np.uint64(band * BAND_BITS)).astype(np.uint16)
        for bit in range(BAND_BITS):
            bucket = quarter & np.uint16(0xFFFF ^ 1 << bit)
            order = np.argsort(bucket, kind="stable")
            bucket = bucket[order]
            ordered = hashes[order]
            for step in range(1, MAX_NEIGHBOURS):
                if not (bucket[step:] == bucket[:-step]).any():
                    break
                close = np.flatnonzero(np.bitwise_count(ordered[step:] ^ ordered[:-step]) <= MAX_DIFFERING_BITS)
                yield order[close], order[close + step]


def _join(groups: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Union-find on arrays. Every image ends up pointing at the lowest index of its group."""
    while (apart := groups[a] != groups[b]).any():
        first = groups[a[apart]]
        second = groups[b[apart]]
        np.minimum.at(groups, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(roots := groups[groups], groups):
            groups[:] = roots
