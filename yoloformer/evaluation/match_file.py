"""A run's `matches.safetensors`: which of its detections were hits, so that a report needs no model and no dataset."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from yoloformer.data.manifest import Manifest
from yoloformer.data.shards import checksum
from yoloformer.errors import UserError
from yoloformer.evaluation.voc import Matches
from yoloformer.storage import Location

FILE_NAME = "matches.safetensors"


class SplitMatches(NamedTuple):
    """The detections of a whole split, and the boxes that had to be found, each with the index of its image."""

    images: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray
    wanted_images: np.ndarray
    wanted_labels: np.ndarray


def split_digest(manifest: Manifest, split: str) -> str:
    """Equal wherever a score on `split` means the same."""
    return checksum(json.dumps([manifest.classes, [shard.content for shard in manifest.splits[split].shards]]).encode())


def save_matches(run: Location, matches: Sequence[Matches]) -> None:
    labels, scores, hits, wanted = map(np.concatenate, zip(*matches, strict=True))
    images, wanted_images = (
        np.repeat(np.arange(len(matches), dtype=np.int32), counts)
        for counts in ([len(m.labels) for m in matches], [len(m.wanted) for m in matches])
    )
    joined = SplitMatches(images, labels.astype(np.int32), scores.astype(np.float32), hits, wanted_images, wanted)
    (run / FILE_NAME).write_bytes(safetensors.numpy.save(joined._asdict()))


def read_matches(run: Location) -> SplitMatches:
    try:
        return SplitMatches(**safetensors.numpy.load((run / FILE_NAME).read_bytes()))
    except (FileNotFoundError, SafetensorError, TypeError):
        raise UserError(
            f"{run / FILE_NAME} is missing or damaged. Delete the run's result.json and repeat its `train` command, "
            "which only scores it again."
        ) from None
