"""How large the training boxes are, and how well anchors cover them."""

from typing import NamedTuple

import numpy as np
from matplotlib.ticker import NullFormatter, ScalarFormatter

from yoloformer.model.heads.yolo.anchors import darknet_anchors, kmeans_anchors, shape_iou
from yoloformer.pages.charts import chart_uri, new_chart
from yoloformer.support.terminal import Table

IMAGE_SIZES = (256, 416, 512, 640, 1024)
TINY_SIDE = 8  # the finest stride
GOOD_FIT = 0.5
MAX_POINTS = 5000


class BoxSizes(NamedTuple):
    chart: str
    by_image_size: Table
    anchor_fit: Table


def describe_box_sizes(shares: np.ndarray, image_size: int) -> BoxSizes:
    """`shares` is each box's width and height over its image's longest side."""
    sizes = shares * image_size
    anchors = {"k-means": kmeans_anchors(sizes, image_size), "darknet": darknet_anchors(image_size)}
    fits = {name: shape_iou(sizes, boxes).max(1) for name, boxes in anchors.items()}
    by_size = Table(
        ["--image-size", "Median side, px", f"Boxes under {TINY_SIDE} px"],
        [
            [size, round(np.median(np.sqrt(shares.prod(1))) * size), f"{np.mean(shares.min(1) * size < TINY_SIDE):.1%}"]
            for size in IMAGE_SIZES
        ],
    )
    anchor_fit = Table(
        ["Anchors", "Mean best IoU", f"Boxes above {GOOD_FIT}"],
        [[name, f"{fit.mean():.2f}", f"{np.mean(fit > GOOD_FIT):.1%}"] for name, fit in fits.items()],
    )
    return BoxSizes(_chart(sizes, anchors, image_size), by_size, anchor_fit)


def _chart(sizes: np.ndarray, anchors: dict[str, np.ndarray], image_size: int) -> str:
    figure = new_chart(5.2, 4.6)
    axes = figure.add_subplot(xscale="log", yscale="log")
    shown = sizes[:MAX_POINTS]
    axes.scatter(shown[:, 0], shown[:, 1], s=6, alpha=0.25, linewidths=0, color="#2b6cb0", label="boxes")
    for (name, boxes), marker, color in zip(anchors.items(), "ox", ("#dd6b20", "#4a5568"), strict=True):
        axes.scatter(boxes[:, 0], boxes[:, 1], s=45, marker=marker, color=color, label=f"{name} anchors")
    axes.set(xlabel=f"Width at --image-size {image_size}, px", ylabel="Height, px")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ScalarFormatter())
        axis.set_minor_formatter(NullFormatter())
    axes.legend(loc="lower right")
    return chart_uri(figure)
