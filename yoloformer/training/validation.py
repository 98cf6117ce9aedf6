"""Scoring a network during training, with each image on exactly one worker."""

from itertools import chain

from yoloformer.data.dataset import Dataset
from yoloformer.data.loader import share_of
from yoloformer.evaluation.scoring import detect_rows
from yoloformer.evaluation.voc import VocScores, match, score_matches
from yoloformer.inference.detector import Detector
from yoloformer.model.network import YoloFormer
from yoloformer.training.team import Team


def score_split(network: YoloFormer, dataset: Dataset, split: str, team: Team, images: int | None = None) -> VocScores:
    """The same scores on every worker. `images` limits them to the split's first few."""
    (rows,) = dataset.cached(split)
    everyone = range(len(rows))[:images]
    mine = (rows[index] for index in everyone[share_of(len(everyone), team.rank, team.size)])
    matches = [match(truth, found) for truth, found in detect_rows(Detector(network), mine, dataset.manifest)]
    return score_matches(list(chain.from_iterable(team.gather(matches))), dataset.manifest.classes)
