"""A report, as `yoloformer.report` and `yoloformer.sweep` return it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from yoloformer.config import Config
from yoloformer.pages.render import holds_page_of
from yoloformer.support.outputs import require_writable
from yoloformer.support.results import Stored
from yoloformer.support.storage import Location
from yoloformer.support.terminal import Block

if TYPE_CHECKING:
    from tune.statistics import Comparison


@dataclass(frozen=True)
class ArmResult:
    config: Config
    dataset: Location
    runs: dict[int, Location]
    """By seed."""
    voc: float
    """The mean over its seeds of area mAP50."""
    margin: float
    """Half of its 95% interval."""
    comparison: "Comparison | None"
    """Its difference from the baseline, and the verdict. None for the baseline."""


@dataclass(frozen=True, repr=False)
class Report(Stored):
    location: Location
    split: str
    baseline: str
    arms: dict[str, ArmResult]
    """Those that have a score."""
    best: str | None
    """The arm that is best on val. None if the runs share no val split."""
    recipe: Location | None
    """Its config, which `train` takes as a recipe."""
    blocks: list[Block]

    def summary(self) -> list[Block]:
        return self.blocks


def require_report_folder(out: Location) -> None:
    require_writable(out, "report", lambda: holds_page_of(out, "report"))
