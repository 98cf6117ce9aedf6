"""What an export loses by its quantization to INT8."""

from itertools import chain, islice

from yoloformer.dataset.reader import Dataset
from yoloformer.evaluation import voc
from yoloformer.evaluation.scoring import detect_rows
from yoloformer.inference.backends import Backend
from yoloformer.inference.detector import Detector
from yoloformer.support.errors import UserError

SCORED_IMAGES = 200
MAX_LOSS = 0.05


def check_score(reference: Backend, exported: Backend, dataset: Dataset) -> str:
    """A sentence on the two mAP50s. Refuses an export that loses more than `MAX_LOSS`.

    It scores val, filled up from train: a handful of images would refuse an export by chance.
    """
    rows = list(islice(chain(dataset.rows("val"), dataset.rows("train")), SCORED_IMAGES))

    def score(backend: Backend) -> float:
        scored = detect_rows(Detector(backend), rows, dataset.manifest)
        return voc.score_matches([voc.match(*pair) for pair in scored], dataset.classes).voc

    before = score(reference)
    after = score(exported)
    sentence = f"On {len(rows)} images its mAP50 is {after:.4f}, and PyTorch's is {before:.4f}."
    if not before:
        raise UserError(f"The model finds nothing in {dataset.location}. Give --int8 data like that it was trained on.")
    if before - after > MAX_LOSS:
        raise UserError(f"{sentence} It was not saved. Export it without --int8.")
    return sentence
