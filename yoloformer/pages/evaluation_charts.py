"""The charts of the evaluation page, as data URIs."""

from collections.abc import Sequence

import numpy as np

from yoloformer.evaluation.curves import Curve
from yoloformer.evaluation.voc import precision_envelope
from yoloformer.pages.charts import chart_uri, new_chart, series_style

MAX_POINTS = 2000
MAX_IN_LEGEND = 30
MAX_NUMBERED = 25
MAX_CONFUSED = 80


def precision_recall(by_class: dict[int, Curve], classes: Sequence[str]) -> str:
    figure = new_chart(7.5, max(4.5, 0.2 * min(len(by_class), MAX_IN_LEGEND)))
    axes = figure.add_subplot(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    for index, (label, curve) in enumerate(by_class.items()):
        rises = np.flatnonzero(np.diff(curve.recall, prepend=0))
        envelope = precision_envelope(curve.precision[rises])
        # From the left edge, and down to 0 at the last recall.
        recall = np.concatenate([[0], curve.recall[rises], curve.recall[rises][-1:]])
        precision = np.concatenate([envelope[:1], envelope, [0]])
        style = series_style(index, marker="")
        axes.step(recall, precision, where="pre", linewidth=1.2, label=classes[label], **style)
    if 0 < len(by_class) <= MAX_IN_LEGEND:
        figure.legend(loc="outside right upper", fontsize="small")
    return chart_uri(figure)


def by_confidence(curve: Curve, chosen: float) -> str:
    figure = new_chart(7, 3.5)
    axes = figure.add_subplot(xlabel="Confidence", xlim=(0, 1), ylim=(0, 1.02))
    points = np.unique(np.searchsorted(-curve.confidence, np.linspace(-1, 0, MAX_POINTS)))
    points = points[points < len(curve.confidence)]
    for name, values in (("Precision", curve.precision), ("Recall", curve.recall), ("F1", curve.f1)):
        axes.plot(curve.confidence[points], values[points], label=name)
    axes.axvline(chosen, color="black", linewidth=0.8, linestyle=":")
    figure.legend(loc="outside right upper")
    return chart_uri(figure)


def confusion_matrix(table: np.ndarray, classes: Sequence[str]) -> str:
    """Of the commonest classes, if there are too many to read."""
    busiest = np.argsort(-(table.sum(0) + table.sum(1))[:-1], kind="stable")[:MAX_CONFUSED]
    shown = [*sorted(busiest), len(classes)]
    shares = (table / np.maximum(table.sum(1, keepdims=True), 1))[np.ix_(shown, shown)]
    side = 3 + min(0.33 * len(shown), 11)
    names = [[*classes, "background"][index] for index in shown]
    figure = new_chart(side, side)
    axes = figure.add_subplot(xlabel="Detected as", ylabel="True class")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", fontsize="small")
    axes.set_yticks(range(len(shown)), names, fontsize="small")
    for (row, column), count in np.ndenumerate(table[np.ix_(shown, shown)]):
        if count and len(shown) <= MAX_NUMBERED:
            color = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(count), ha="center", va="center", fontsize="x-small", color=color)
    return chart_uri(figure)
