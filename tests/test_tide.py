"""What `eval --out` says of a model's errors."""

import json

import numpy as np
import pytest
from files import write, write_coco, write_voc
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yoloformer.evaluation import tide, voc
from yoloformer.evaluation.curves import curves
from yoloformer.evaluation.ground_truth import GroundTruth
from yoloformer.evaluation.tide import ErrorType
from yoloformer.inference.detections import Detections

CLASSES = ["cat", "dog"]


def scene(objects, found):
    """Boxes are 10 wide. An object is (x, label), and a detection is (x, label, score)."""
    (x, labels), (found_x, found_labels, scores) = (
        np.reshape(rows, (-1, width)).T for rows, width in ((objects, 2), (found, 3))
    )
    boxes, found_boxes = (np.outer(left, [1, 0, 1, 0]) + np.array([0, 0, 10, 10]) for left in (x, found_x))
    no = np.zeros(len(x), bool)
    return GroundTruth(boxes, labels.astype(int), no, no, x * 0 + 100), Detections(
        found_boxes, scores, found_labels.astype(int), CLASSES, 999, 10
    )


@pytest.mark.parametrize(
    ("error", "found", "lost"),
    [
        (ErrorType.CLASS, [(0, 0, 0.9), (50, 1, 0.8)], 1 / 2),
        (ErrorType.LOCALIZATION, [(0, 0, 0.9), (56, 0, 0.8)], 1 / 2),
        (ErrorType.DUPLICATE, [(0, 0, 0.9), (1, 0, 0.8), (50, 0, 0.7)], 1 / 6),
        (ErrorType.BACKGROUND, [(200, 0, 0.9), (0, 0, 0.8), (50, 0, 0.7)], 1 / 3),
        (ErrorType.MISS, [(0, 0, 0.9)], 1 / 2),
    ],
)
def test_each_kind_of_error_is_charged_with_its_own_loss(error, found, lost):
    classified = [tide.classify_errors(*scene([(0, 0), (50, 0)], found), 0.5)]
    assert tide.map_lost(classified, CLASSES) == pytest.approx({k: lost * (k == error) for k in tide.MEANINGS})
    assert tide.error_counts(classified) == {k: int(k == error) for k in tide.MEANINGS}


@pytest.mark.parametrize("seed", range(20))
def test_the_analysis_accounts_for_every_box_and_detection(seed):
    rng = np.random.default_rng(seed)
    scenes = [
        scene(rng.integers([40, 2], size=(rng.integers(5), 2)), rng.random((rng.integers(9), 3)) * [40, 2, 1])
        for _ in range(6)
    ]
    classified = [tide.classify_errors(*pair, 0.5) for pair in scenes]
    plain = voc.score_matches([voc.match(*pair) for pair in scenes], CLASSES)
    assert voc.score_matches([image.matches() for image in classified], CLASSES) == plain
    assert min(tide.map_lost(classified, CLASSES).values()) >= -1e-12
    table = tide.confusion(classified, 2)
    assert table.sum(1)[:2].tolist() == [score.boxes for score in plain.classes.values()]
    assert table[:, :2].sum() == sum(len(found) for _, found in scenes)


def test_the_best_threshold():
    pair = scene([(0, 0), (50, 1), (90, 1)], [(0, 0, 0.9), (200, 0, 0.7), (50, 1, 0.6), (220, 0, 0.3), (240, 1, 0.2)])
    best = curves([voc.match(*pair)])[0].best()
    assert best == pytest.approx({"confidence": 0.6, "precision": 2 / 3, "recall": 2 / 3, "f1": 2 / 3})


def test_the_page_and_coco_results_under_the_sources_own_ids(tmp_path, prepared, cli):
    images = {"a.jpg": [{"category_id": 17, "id": 1}], "b.jpg": [{"category_id": 90, "id": 2}]}
    images = {name: [one | {"area": 900, "iscrowd": 0} for one in own] for name, own in images.items()}
    truth = write_coco(tmp_path / "s", "val", images, {90: "<b>=1+1 $x^$", 17: "Cat"})
    line = {"image": "a.jpg", "detections": [{"label": "cat", "score": 0.9, "box": [10, 20, 40, 47]}]}
    saved = write(tmp_path / "d.jsonl", json.dumps(line))
    dataset = prepared(tmp_path / "s").location
    report = cli("eval", dataset, "--detections", saved, "--out", tmp_path / "out", "--json").json
    page = (tmp_path / "out/index.html").read_text()
    results = tmp_path / "out/coco-results.json"
    assert "&lt;b&gt;=1+1" in page and "<b>=" not in page and "b.jpg: 0 wrong, 1 not found" in page
    assert json.loads(results.read_text()) == [
        {"image_id": 0, "category_id": 17, "bbox": [10, 20, 30, 27], "score": 0.9}
    ]
    official = COCOeval(index := COCO(truth), index.loadRes(str(results)), "bbox")
    official.evaluate()
    official.accumulate()
    official.summarize()
    assert official.stats[0] == pytest.approx(report["coco"]["AP"])


@pytest.mark.parametrize("found", [[], [{"label": "cat", "score": 0.9, "box": [10, 20, 40, 47]}]])
def test_results_of_a_source_without_ids_are_read_back(tmp_path, prepared, cli, found):
    write_voc(tmp_path / "s/test", "a")
    saved = write(tmp_path / "d.jsonl", json.dumps({"image": "a.jpg", "detections": found}))
    command = ("eval", prepared(tmp_path / "s").location, "--json", "--detections")
    assert cli(*command, saved, "--out", tmp_path / "out").json["voc"] == len(found)
    assert cli(*command, tmp_path / "out/coco-results.json").json["voc"] == len(found)
