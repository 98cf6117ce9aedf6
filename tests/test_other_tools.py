"""Scoring the detections that other tools save."""

import json

import pytest
from files import write, write_coco, write_image

import yoloformer

CLASSES = ["cone", "cube", "ball", "rare"]
STEMS = ["0003", "0001", "0002"]
LINE = f"{25 / 80} {35 / 60} {30 / 80} {30 / 60}"


@pytest.fixture(params=["yolo", "coco"])
def dataset(request, tmp_path):
    """Image n has one box of class n. COCO's ids are Roboflow's: images from 0, and categories from 1."""
    source = tmp_path / "s"
    if request.param == "coco":
        images = {f"{stem}.jpg": [{"category_id": number}] for number, stem in enumerate(STEMS, 1)}
        write_coco(source, "val", images, dict(enumerate(CLASSES, 1)))
    else:
        write(source / "classes.txt", "\n".join(CLASSES))
        for number, stem in enumerate(STEMS):
            write_image(source / f"images/val/{stem}.jpg")
            write(source / f"labels/val/{stem}.txt", f"{number} {LINE}")
    return yoloformer.prepare(source, out=tmp_path / "d")


def results(tmp_path, first, **more):
    """Perfect detections, whose image ids are the stems as numbers."""
    entries = [
        {"image_id": int(stem), "category_id": first + number, "bbox": [10, 20, 30, 30], "score": 0.9}
        | {key: values[number] for key, values in more.items()}
        for number, stem in enumerate(STEMS)
    ]
    return write(tmp_path / "results.json", json.dumps(entries))


def own_first(dataset):
    return 1 if dataset.manifest.sources[0].format == "COCO" else 0


def test_names_count_before_ids(dataset, tmp_path):
    file = results(tmp_path, 50, category_name=CLASSES, file_name=[f"x/{s}.png" for s in STEMS], image_id=[0, 0, 0])
    assert yoloformer.evaluate(dataset, detections=file).voc == 1


def test_numeric_stems_are_image_ids(dataset, tmp_path):
    assert yoloformer.evaluate(dataset, detections=results(tmp_path, own_first(dataset))).voc == 1


@pytest.mark.parametrize(("shift", "words"), [(1, "by the boxes that they lie on"), (2, "not among")])
def test_another_numbering_is_refused_until_it_is_given(dataset, tmp_path, cli, shift, words):
    first = own_first(dataset) + shift
    command = ("eval", dataset, "--json", "--detections", results(tmp_path, first))
    assert cli(*command).refused(words, "--categories", "--first-category")
    names = write(tmp_path / "data.yaml", f"names: {CLASSES}")
    listed = ",".join(f"{number}={name}" for number, name in enumerate(CLASSES, first))
    for flags in (
        ("--first-category", first),
        ("--categories", listed),
        ("--categories", names, f"--first-category={first}"),
    ):
        assert cli(*command, *flags).json["voc"] == 1
    assert yoloformer.evaluate(dataset, detections=command[-1], categories=dict(enumerate(CLASSES, first))).voc == 1
    assert cli(*command, "--categories", "nowhere.json").refused("neither a file nor a list")


def test_a_detector_that_is_merely_wrong_gets_its_score(dataset, tmp_path):
    file = results(tmp_path, 0, category_id=[own_first(dataset)] * 3)
    assert 0 < yoloformer.evaluate(dataset, detections=file).voc < 0.5


def test_a_folder_of_yolo_text(dataset, tmp_path, cli):
    for number, stem in enumerate(STEMS):
        write(tmp_path / f"predict/labels/{stem}.txt", f"{number} {LINE} 0.8\r\n3 0.1 0.1 0.1 0.1 0.2 17\r\n")
    command = ("eval", dataset, "--json", "--detections", tmp_path / "predict")
    assert cli(*command).json["voc"] == 1
    write(tmp_path / "predict/classes.txt", "cube\ncone\nball\nrare")
    assert cli(*command).refused("0=cone, 1=cube")
    write(tmp_path / "predict/labels/0001.txt", f"0 {LINE}")
    assert cli(*command).refused("0001.txt, line 1", "save_conf")
