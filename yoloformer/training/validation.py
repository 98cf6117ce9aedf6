"""Scoring a network during training, with each image on exactly one worker."""

import copy
from itertools import chain

from yoloformer.data.dataset import Dataset
from yoloformer.data.loader import share_of
from yoloformer.evaluation.scoring import detect_rows
from yoloformer.evaluation.voc import Matches, match
from yoloformer.inference.backends import TorchBackend, torch_backend
from yoloformer.inference.detector import Detector
from yoloformer.model.network import YoloFormer
from yoloformer.training.team import Team


def match_split(
    network: YoloFormer, dataset: Dataset, split: str, team: Team, images: int | None = None
) -> list[Matches]:
    """Of all images, on every worker. `images` limits them to the split's first few."""
    (rows,) = dataset.cached(split)
    everyone = range(len(rows))[:images]
    mine = (rows[index] for index in everyone[share_of(len(everyone), team.rank, team.size)])
    # On a GPU, folding a copy would take longer than it saves.
    backend = torch_backend(copy.deepcopy(network)) if team.device.type == "cpu" else TorchBackend(network)
    found = detect_rows(Detector(backend), mine, dataset.manifest)
    return list(chain.from_iterable(team.gather([match(*pair) for pair in found])))
