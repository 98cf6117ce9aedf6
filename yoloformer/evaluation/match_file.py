"""A run's `matches.safetensors`: its true and false positives, so that a report needs no model and no dataset."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from yoloformer.dataset.manifest import Manifest
from yoloformer.evaluation.voc import Matches
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location, checksum

FILE_NAME = "matches.safetensors"


class SplitMatches(NamedTuple):
    """The detections of a whole split, and the boxes that had to be found, each with the index of its image."""

    images: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    true_positives: np.ndarray
    target_images: np.ndarray
    target_labels: np.ndarray


STORED_KEYS = ("images", "labels", "scores", "hits", "wanted_images", "wanted_labels")
"""Of the fields of `SplitMatches`, in their order."""


def split_digest(manifest: Manifest, split: str) -> str:
    """Equal wherever a score on `split` means the same."""
    return checksum(json.dumps([manifest.classes, [shard.content for shard in manifest.splits[split].shards]]).encode())


def save_matches(run: Location, matches: Sequence[Matches]) -> None:
    labels, scores, true_positives, target_labels = map(np.concatenate, zip(*matches, strict=True))
    numbers = np.arange(len(matches), dtype=np.int32)
    joined = SplitMatches(
        images=np.repeat(numbers, [len(image.labels) for image in matches]),
        labels=labels.astype(np.int32),
        scores=scores.astype(np.float32),
        true_positives=true_positives,
        target_images=np.repeat(numbers, [len(image.targets) for image in matches]),
        target_labels=target_labels,
    )
    write_matches(run, joined)


def write_matches(run: Location, matches: SplitMatches) -> None:
    (run / FILE_NAME).write_bytes(safetensors.numpy.save(dict(zip(STORED_KEYS, matches, strict=True))))


def read_matches(run: Location) -> SplitMatches:
    try:
        tensors = safetensors.numpy.load((run / FILE_NAME).read_bytes())
        return SplitMatches(*(tensors[key] for key in STORED_KEYS))
    except (FileNotFoundError, SafetensorError, KeyError):
        raise UserError(
            f"{run / FILE_NAME} is missing or damaged. Delete the run's result.json and repeat its `train` command, "
            "which only scores it again."
        ) from None
