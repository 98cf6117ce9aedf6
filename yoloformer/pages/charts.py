"""What all charts share."""

import io
import warnings
from typing import Any

from matplotlib.figure import Figure
from matplotlib.text import Text

from yoloformer.pages.render import data_uri

MARKERS = "osD^v<>PX*"
LINE_STYLES = ("-", "--", ":")


def new_chart(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def series_style(index: int, **changes: object) -> dict[str, Any]:
    """Ten colours, and then the same with other markers and dashes."""
    turn, color = divmod(index, 10)
    return {
        "color": f"C{color}",
        "marker": MARKERS[turn % len(MARKERS)],
        "linestyle": LINE_STYLES[turn % len(LINE_STYLES)],
        **changes,
    }


def chart_uri(figure: Figure) -> str:
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a class may be named $x$
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # letters that the font lacks
        figure.savefig(picture, format="png", dpi=150)
    return data_uri("image/png", picture.getvalue())
