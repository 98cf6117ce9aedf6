"""Detections as COCO's results JSON, under each source's own ids."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from yoloformer.dataset.manifest import Manifest
from yoloformer.dataset.schema import Row
from yoloformer.inference.detections import Detections


def category_names(manifest: Manifest, split: str) -> dict[str, dict[str, str]]:
    """For each COCO source, its category ids as JSON and the dataset's name for each."""
    # A val split that `prepare` made came from the train file.
    tables = {s.name: s.category_ids.get(split) or s.category_ids.get("train") for s in manifest.sources}
    return {source: table for source, table in tables.items() if table}


def coco_results(
    rows: Iterable[Row], by_image: Sequence[Detections], manifest: Manifest, split: str
) -> dict[str, list[dict[str, Any]]]:
    """By source. Where a source has no ids, file stems and class indexes stand for them."""
    ids = {
        source: {name: json.loads(identity) for identity, name in reversed(table.items())}
        for source, table in category_names(manifest, split).items()
    }
    indexes = {name: index for index, name in enumerate(manifest.classes)}
    results: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for row, detections in zip(rows, by_image, strict=True):
        image = json.loads(row.image_id) if row.image_id else row.name
        categories = ids.get(row.source, indexes)
        results[row.source] += [
            {"image_id": image, "category_id": categories[label], "bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}
            for label, score, (x0, y0, x1, y1) in detections
            if label in categories
        ]
    return results
