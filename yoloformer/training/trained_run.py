"""A finished run, as `yoloformer.train` returns it."""

from dataclasses import dataclass
from typing import Any

from yoloformer.config import Config
from yoloformer.evaluation.voc import VocScores
from yoloformer.model.files import WEIGHTS_NAME
from yoloformer.support.results import Stored
from yoloformer.support.storage import Location
from yoloformer.support.terminal import Block, short
from yoloformer.training.run import Result, Run


@dataclass(frozen=True, repr=False)
class TrainedRun(Stored):
    location: Location
    dataset: Location
    """The prepared dataset, which is inside the run if `train` was given a source."""
    config: Config
    """Every setting, with the value that it took."""
    result: Result

    @property
    def scores(self) -> dict[str, VocScores]:
        """Of the saved weights, on `val` and `test` where the dataset has them."""
        return {split: VocScores.from_json(stored) for split, stored in self.result.scores.items()}

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of its learning curves."""
        return Run(self.location).metrics()

    def summary(self) -> list[Block]:
        result = self.result
        chosen = f"step {result.best_step:,}, the best on {result.chosen_on}" if result.chosen_on else "the last step"
        blocks: list[Block] = [f"Saved {short(self.location / WEIGHTS_NAME)}, from {chosen}."]
        for split, scores in self.scores.items():
            details = f"{scores.voc07:.4f} at 11 points, {scores.images:,} images"
            if split == result.chosen_on == "test":
                details += "; inflated, since it chose the epoch"
            blocks.append(f"{split} mAP50 {scores.voc:.4f} ({details})")
            blocks += [f"Note: {note}" for note in result.scores[split]["notes"]]
        return blocks
