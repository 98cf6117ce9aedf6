"""Which pixels an image's boxes were drawn on: the upright or the stored ones, at this size or an earlier one.

One image often cannot tell. The others of its source, which one tool labelled, then decide for it.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from yoloformer.formats.record import Record
from yoloformer.support.errors import UserError
from yoloformer.support.images import Picture

TOLERANCE = 0.02  # of a side: sizes that differ by less are the same, and a box may reach this far outside
CONVINCING_LOG_ODDS = math.log(20)

Size = tuple[float, float]


class Clue(NamedTuple):
    """What one image says. None is a question that it raises and cannot answer."""

    upright: bool | None = True
    resized: bool | None = False
    shows_exif_use: bool = False
    has_other_size: bool = False
    log_odds_of_resizing: float = 0

    @property
    def is_open(self) -> bool:
        return self.upright is None or self.resized is None


class Verdict(NamedTuple):
    """A source's answers to its images' open questions."""

    upright: bool
    resized: bool | None

    @classmethod
    def of(cls, clues: Iterable[Clue]) -> "Verdict":
        clues = list(clues)
        turns = [clue.upright for clue in clues if clue.shows_exif_use]
        upright = turns.count(True) >= turns.count(False)
        sizes = {clue.resized for clue in clues if clue.has_other_size} - {None}
        log_odds = sum(clue.log_odds_of_resizing for clue in clues)
        if len(sizes) == 1:
            return cls(upright, sizes.pop())
        return cls(upright, log_odds > 0 if not sizes and abs(log_odds) > CONVINCING_LOG_ODDS else None)


def examine(record: Record, picture: Picture, resized: bool | None) -> Clue:
    """`resized` is the user's answer, if there is one."""
    if record.size is None:  # boxes in shares fit any size, and say nothing of EXIF
        return Clue()
    annotated = record.size if all(0 < side < math.inf for side in record.size) else None
    clue = _orientation(annotated, picture)
    real = picture.size(clue.upright is not False)
    if annotated is None or not record.objects or all(map(_is_close, annotated, real)):
        return clue
    if resized is not None:
        return clue._replace(resized=resized)
    clue = clue._replace(has_other_size=True)
    outside_real = _boxes_outside(record, real)
    outside_annotated = _boxes_outside(record, annotated)
    if outside_real != outside_annotated:
        return clue._replace(resized=outside_real > outside_annotated)
    # Boxes that all fit the smaller frame are the likelier to have been drawn in it, the smaller it is.
    log_odds = len(record.objects) * (sum(map(math.log, real)) - sum(map(math.log, annotated)))
    return clue._replace(resized=None, log_odds_of_resizing=log_odds)


def require_known_size(record: Record, real: Size, resized: bool | None, name: str) -> None:
    """Another shape may come of stretching, cropping, padding or turning, and only the first can be undone."""
    assert record.size
    width, height = record.size
    if resized is None or (resized and not _is_close(width / height, real[0] / real[1])):
        raise UserError(
            f"{name} is {real[0]}x{real[1]}, and was labelled as {width:g}x{height:g}, so its boxes may be misplaced. "
            "Run `prepare` with --resized true if the images were scaled or stretched after labelling, or with "
            "--resized false if only the annotated sizes are wrong."
        )


def _orientation(annotated: Size | None, picture: Picture) -> Clue:
    if not picture.is_turned:
        return Clue()
    width, height = picture.size()
    if annotated is None or annotated[0] == annotated[1] or picture.size(upright=False) == (width, height):
        return Clue(upright=None)
    return Clue(upright=(annotated[0] > annotated[1]) == (width > height), shows_exif_use=True)


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=TOLERANCE)


def _boxes_outside(record: Record, size: Size) -> int:
    right = size[0] * (1 + TOLERANCE) + 1
    bottom = size[1] * (1 + TOLERANCE) + 1
    return sum(max(item.box[::2]) > right or max(item.box[1::2]) > bottom for item in record.objects)
