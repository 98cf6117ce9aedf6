import json

import numpy as np
import pytest
import torch
from files import CAT, CAT_BOX, encoded, picture, write, write_voc

from yoloformer.evaluation import coco, voc
from yoloformer.evaluation.ground_truth import GroundTruth
from yoloformer.inference.detections import Detections
from yoloformer.inference.letterbox import letterbox
from yoloformer.inference.nms import detection_cap, select
from yoloformer.support.boxes import area

CLASSES = ["cat", "dog"]
A = [0, 0, 40, 40]
B = [100, 0, 140, 40]
FAR = [300, 300, 340, 340]


def truth(boxes, labels=None, difficult=(), crowd=()):
    boxes, index = np.array(boxes, float).reshape(-1, 4), np.arange(len(boxes))
    labels = np.zeros(len(boxes), int) if labels is None else labels
    return GroundTruth(boxes, labels, np.isin(index, difficult), np.isin(index, crowd), area(boxes))


def found(boxes, labels=None, scores=None):
    """Best first, unless `scores` says otherwise."""
    count = len(boxes)
    labels = np.zeros(count, int) if labels is None else labels
    scores = np.linspace(1, 0.1, count) if scores is None else scores
    return Detections(np.array(boxes, float).reshape(-1, 4), scores, labels, CLASSES, 500, 500)


def both_protocols(wanted, detections):
    scores = voc.score_matches([voc.match(wanted, detections)], CLASSES)
    return scores.voc, coco.coco_figures([wanted], [detections], len(CLASSES))["AP50"]


@pytest.mark.parametrize(
    ("wanted", "detections", "expected"),
    [
        (truth([A]), found([A]), 1),
        (truth([A]), found([FAR, A]), 0.5),
        (truth([A]), found([]), 0),
        (truth([A, B], difficult=[1]), found([B, A]), 1),
        (truth([A, B], difficult=[1]), found([A]), 1),
        (truth([A, [90, 0, 400, 200]], crowd=[1]), found([B, B, A]), 1),
    ],
)
def test_small_cases(wanted, detections, expected):
    assert both_protocols(wanted, detections) == pytest.approx((expected, expected))


def test_a_class_with_no_true_box_is_left_out_and_marked():
    scores = voc.score_matches([voc.match(truth([A]), found([A, B], np.array([0, 1])))], CLASSES)
    assert (scores.voc, scores.classes["dog"].voc) == (1, None)


def devkit_ap(truths, detections, label):
    """The devkit's loop, one detection at a time."""
    ranked = sorted(
        (-score, image, box.tolist())
        for image, d in enumerate(detections)
        for box, score in zip(d.boxes[d.labels == label], d.scores[d.labels == label], strict=True)
    )
    taken = set()
    hits = []
    for _, image, (x0, y0, x1, y1) in ranked:
        best = 0
        chosen = None
        for index in np.flatnonzero(truths[image].labels == label):
            a0, b0, a1, b1 = truths[image].boxes[index]
            shared = max(0, min(x1, a1) - max(x0, a0)) * max(0, min(y1, b1) - max(y0, b0))
            overlap = shared / ((x1 - x0) * (y1 - y0) + (a1 - a0) * (b1 - b0) - shared)
            best, chosen = (overlap, index) if overlap > best else (best, chosen)
        if best < 0.5:
            hits.append(False)
        elif not truths[image].difficult[chosen]:
            hits.append((image, chosen) not in taken)
            taken.add((image, chosen))
    recall = np.cumsum(hits) / sum(np.sum((t.labels == label) & ~t.difficult) for t in truths)
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    by_area = sum(rise * precision[i:].max() for i, rise in enumerate(np.diff(recall, prepend=0)))
    return by_area, np.mean([precision[recall >= step / 10].max(initial=0) for step in range(11)])


@pytest.mark.parametrize("seed", range(5))
def test_vectorized_scoring_equals_the_devkits_loop(seed):
    rng = np.random.default_rng(seed)
    truths = []
    detections = []
    for _ in range(20):
        corner = rng.uniform(0, 60, (5, 2))
        boxes = np.hstack([corner, corner + rng.uniform(30, 60, (5, 2))])
        labels = rng.integers(2, size=5)
        truths.append(truth(boxes, labels, difficult=rng.integers(10, size=2)))
        near = rng.integers(5, size=rng.integers(12))
        detections.append(
            found(boxes[near] + rng.uniform(-12, 12, (len(near), 4)), labels[near], rng.random(len(near)))
        )
    scores = voc.score_matches(list(map(voc.match, truths, detections)), CLASSES)
    for label, score in enumerate(scores.classes.values()):
        assert (score.voc, score.voc07) == pytest.approx(devkit_ap(truths, detections, label))


def test_nms_is_per_class_and_the_cap_follows_the_data():
    boxes = torch.tensor([[A, [1, 1, 41, 41], B]], dtype=torch.float32)
    scores = torch.tensor([[[0.9, 0], [0.8, 0.7], [0.0005, 0]]])
    ((_, kept, labels),) = select(boxes, scores, 0.001, 0.5, 300)
    assert (kept.round(3).tolist(), labels.tolist()) == ([0.9, 0.7], [0, 1])
    many = torch.arange(900.0).view(1, -1, 1) * 50 + torch.tensor(A)
    assert len(select(many, torch.rand(1, 900, 1) + 0.1, 0.001, 0.5, detection_cap(900))[0][0]) == 900
    assert coco.images_over_the_cap([truth([A] * 101), truth([A] * 100), truth([])]) == 1


@pytest.mark.parametrize(("width", "height"), [(3775, 1571), (100, 100), (37, 501)])
def test_boxes_map_back_through_the_padding_that_was_applied(width, height):
    canvas, fit = letterbox(np.full((height, width, 3), 255, np.uint8), 416)
    y, x = np.nonzero(canvas[..., 0] == 255)
    inner = np.array([[x.min() + 1, y.min() + 1, x.max(), y.max()]], float)
    across = width / (np.ptp(x) + 1)
    down = height / (np.ptp(y) + 1)
    np.testing.assert_allclose(fit.to_image(inner), [[across, down, width - across, height - down]])


def line(image, *boxes, label="cat"):
    return json.dumps({"image": image, "detections": [{"label": label, "score": 0.9, "box": b} for b in boxes]}) + "\n"


class TestDetectionFiles:
    def test_they_are_in_the_original_pixels_and_match_by_stem(self, tmp_path, prepared, cli):
        write_voc(tmp_path / "s/val", "a.1", [("cat", (101, 101, 300, 300))], image=encoded(picture(0, 640, 480)))
        dataset = prepared(tmp_path / "s", "--max-side", 64)
        text = "\ufeff" + line("C:\\x\\a.1.PNG", [100, 100, 300, 300], label="Cat") + "\r\n" + line("other.jpg")
        report = cli("eval", dataset.location, "--detections", write(tmp_path / "d.jsonl", text), "--json").json
        assert (report["split"], report["images"], report["voc"], report["voc07"]) == ("val", 1, 1, 1)
        assert (report["coco"]["APl"], report["coco"]["APs"]) == (pytest.approx(1), None)
        assert "1 images of d.jsonl are not in the val split" in report["notes"][0]

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            (line("twice.jpg"), "ambiguous"),
            (line("x/a.jpg") + line("y/a.jpg"), "line 2"),
            (line("elsewhere.jpg"), "--split"),
            (line("a.jpg", CAT_BOX, label="0"), "No class"),
            (line("a.jpg", [30, 30, 5, 5]), "x0, y0, x1, y1"),
            ("{]", "line 1"),
        ],
    )
    def test_a_file_that_cannot_be_trusted_is_refused(self, tmp_path, prepared, cli, text, cause):
        for folder, stem in (("one", "a"), ("one", "twice"), ("two", "twice")):
            write_voc(tmp_path / folder / "test", stem, [CAT])
        dataset = prepared(tmp_path / "one", tmp_path / "two")
        assert cli("eval", dataset.location, "--detections", write(tmp_path / "d.jsonl", text)).refused(cause)

    def test_fail_under(self, shapes, tmp_path, cli):
        command = ("eval", shapes.location, "--detections", write(tmp_path / "d.jsonl", ""), "--fail-under")
        assert (cli(*command, 0).code, cli(*command, 0.1).code) == (0, 1)


def test_cocos_own_example(real_data, tmp_path, prepared, cli):
    folder = real_data / "eval/coco-100"
    file = write(tmp_path / "s/instances_val.json", (folder / "instances_val2014_100.json").read_bytes())
    for image in json.loads(file.read_text())["images"]:
        write(tmp_path / "s" / image["file_name"], encoded(picture(0, image["width"], image["height"])))
    results = folder / "instances_val2014_fakebbox100_results.json"
    report = cli("eval", prepared(tmp_path / "s").location, "--detections", results, "--json").json
    assert report["coco"] == pytest.approx(json.loads((folder / "expected.json").read_text())["bbox"], abs=1e-6)


def test_padillas_worked_example(real_data, tmp_path, prepared, cli):
    lines = []
    for file in sorted((real_data / "eval/padilla/groundtruths").iterdir()):
        true, ours = (
            np.loadtxt(f, str, ndmin=2)[:, 1:].astype(float) for f in (file, file.parents[1] / "detections" / file.name)
        )
        objects = [("person", (x + 1, y + 1, x + w + 1, y + h + 1)) for x, y, w, h in true]
        write_voc(tmp_path / "s/test", file.stem, objects, image=encoded(picture(file, 300, 300)))
        detections = [{"label": "person", "score": s, "box": [x, y, x + w + 1, y + h + 1]} for s, x, y, w, h in ours]
        lines.append(json.dumps({"image": file.stem, "detections": detections}))
    results = write(tmp_path / "d.jsonl", "\n".join(lines))
    report = cli("eval", prepared(tmp_path / "s").location, "--detections", results, "--iou", 0.3, "--json").json
    assert (report["voc"], report["voc07"]) == pytest.approx((0.2456, 0.2684), abs=1e-4)
