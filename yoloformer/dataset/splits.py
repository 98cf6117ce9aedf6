"""Settling which image is in which split, so that training never sees what it is judged on."""

from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from yoloformer.dataset.manifest import NearCopies, PrepareOptions
from yoloformer.dataset.near_copies import group_near_copies
from yoloformer.dataset.scan import Scanned
from yoloformer.formats.findings import MAX_FILES_NAMED, Cause, Findings
from yoloformer.formats.record import SPLITS

MAX_VAL_IMAGES = 500


def settle_splits(
    scanned: list[Scanned], train_only: Collection[str], options: PrepareOptions, findings: Findings
) -> tuple[dict[str, list[Scanned]], dict[str, NearCopies]]:
    """Each split's images, with train shuffled, and the near copies that the user's own splits hold."""
    scanned = _without_leaks(scanned, findings)
    hashes = np.array([image.hashes for image in scanned], np.uint64).reshape(-1, 2)
    groups: dict[int, list[Scanned]] = defaultdict(list)
    for image, group in zip(scanned, group_near_copies([image.key for image in scanned], hashes).tolist(), strict=True):
        groups[group].append(image)
    rng = np.random.default_rng(options.seed)
    _make_val(scanned, list(groups.values()), train_only, options.val_fraction, rng)
    splits: dict[str, list[Scanned]] = {split: [image for image in scanned if image.split == split] for split in SPLITS}
    # A mosaic is made of neighbours in a shard, who should be a fair sample of all sources.
    splits["train"] = [splits["train"][index] for index in rng.permutation(len(splits["train"]))]
    return splits, _near_copies_of_train(groups.values())


def _without_leaks(scanned: list[Scanned], findings: Findings) -> list[Scanned]:
    held_out = {image.picture for image in scanned if image.split != "train"}
    kept = []
    for image in scanned:
        if image.split == "train" and image.picture in held_out:
            findings.add(Cause.LEAKED, image.key)
        else:
            kept.append(image)
    return kept


def _make_val(
    scanned: list[Scanned],
    groups: list[list[Scanned]],
    train_only: Collection[str],
    fraction: float,
    rng: np.random.Generator,
) -> None:
    """Moves whole groups of near copies from train to val, for each source that has no val of its own."""
    exempt = {image.source for image in scanned if image.split == "val"} | set(train_only)
    training = Counter(image.source for image in scanned if image.split == "train" and image.source not in exempt)
    room = Counter({source: min(MAX_VAL_IMAGES, round(fraction * n), n - 1) for source, n in training.items()})
    for index in rng.permutation(len(groups)):
        group = groups[index]
        needed = Counter(image.source for image in group)
        # A near copy of a test image would let the test split help to choose the checkpoint.
        if all(image.split == "train" for image in group) and all(room[s] >= n for s, n in needed.items()):
            room.subtract(needed)
            for image in group:
                image.split = "val"


def _near_copies_of_train(groups: Collection[list[Scanned]]) -> dict[str, NearCopies]:
    found = {"val": NearCopies(), "test": NearCopies()}
    for group in groups:
        training = [image for image in group if image.split == "train"]
        if len(training) in (0, len(group)):
            continue
        hashes = np.array([image.hashes for image in training], np.uint64)
        for image in (image for image in group if image.split != "train"):
            copies = found[image.split]
            copies.count += 1
            if len(copies.pairs) < MAX_FILES_NAMED:
                closest = np.bitwise_count(hashes ^ np.uint64(image.hashes[0])).min(1).argmin()
                copies.pairs.append((image.key, training[closest].key))
    return found
