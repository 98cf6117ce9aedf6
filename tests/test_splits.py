"""Which image is trained on, and which is scored."""

import numpy as np
import pytest
from files import CAT, contents, counted, encoded, picture, sizes, voc_xml, write, write_coco, write_image, write_voc
from PIL import ImageChops
from test_formats import CAT_LINE

from yoloformer.formats.split_names import FolderSplits


@pytest.mark.parametrize("seed", range(3))
def test_adding_images_moves_none_from_train_to_val(tmp_path, prepared, seed):
    trained = set()
    for count in (8, 20, 60, 150):
        for number in range(count):
            write_voc(tmp_path / "s", f"{count - number}", image=encoded(picture(count - number)))
        for number in range(count // 10):
            write_voc(tmp_path / "s", f"0 copy {number}", image=encoded(picture(number + 1), quality=60))
        dataset = prepared(tmp_path / "s", "--val-fraction", 0.2, "--seed", seed)
        assert dataset.size("val") and not trained & set(contents(dataset, "val"))
        trained |= set(contents(dataset))
    assert dataset.size("val") == pytest.approx(30, abs=15)


@pytest.mark.parametrize(
    "layout",
    [
        {"train/bus": "train", "train/train": "train", "test/bus": "test", "test/train": "test"},
        {"training/train": "train", "training/valid": "val"},
        {"beaker": None, "test tube": None},
        {"train/test tube": "train", "val/test tube": "val"},
        {"images/val2017": "val", "images/extra": None},
        {"my_test_images": "test"},
    ],
)
def test_a_class_folder_is_no_split(layout):
    splits = FolderSplits(f"{folder}/a.jpg" for folder in layout)
    assert {folder: splits.of_folder(folder) for folder in layout} == layout


@pytest.mark.parametrize("kind", ["yolo", "coco", "voc"])
def test_an_unlabelled_test_split_is_never_scored(tmp_path, prepared, kind):
    source = tmp_path / "s"
    for split in ("train", "val", "test"):
        is_labelled = split != "test"
        write_image(source / split / "a.jpg")
        if kind == "coco":
            write_coco(source, split, {"a.jpg": [{}] * is_labelled})
        elif kind == "voc":
            write(source / split / "a.xml", voc_xml([CAT] * is_labelled))
        elif is_labelled:
            write(source / split / "a.txt", CAT_LINE)
            write(source / "classes.txt", "cat")
    dataset = prepared(source)
    assert (dataset.split_to_score(None), counted(dataset)) == ("val", {"unlabelled_split": 1})


def test_one_folder_given_as_train_and_val_gets_a_real_split(tmp_path, prepared):
    for number in range(12):
        write_image(tmp_path / f"s/images/{number}.jpg")
        write(tmp_path / f"s/labels/{number}.txt", CAT_LINE)
    write(tmp_path / "s/data.yaml", "train: images\nval: images\nnames: [cat]")
    dataset = prepared(tmp_path / "s", "--val-fraction", 0.1)
    assert sum(sizes(dataset)) == 12 and dataset.size("train") > dataset.size("val") > 0
    assert counted(dataset) == {"split_repeats_train": 12}


def test_a_fixed_cameras_scenes_are_not_copies_and_a_shifted_or_resaved_one_is(tmp_path, prepared):
    rng = np.random.default_rng(0)
    scenes = []
    for number in range(40):
        scenes.append(picture("ground", 640, 480).point(lambda level: 60 + level // 2))
        x, y = (rng.integers(10, size=2) + np.array([number % 8 * 70, number // 8 * 90])).tolist()
        scenes[-1].paste("white", (x, y, x + 30, y + 30))
        write_voc(tmp_path / "s" / ("test" if number % 4 else "train"), number, image=encoded(scenes[-1]), size=None)
    assert prepared(tmp_path / "s").manifest.near_copies["test"].count == 0
    write_voc(tmp_path / "s/test", "resaved", image=encoded(scenes[4].resize((320, 240)), quality=50), size=None)
    write_voc(tmp_path / "s/test", "shifted", image=encoded(ImageChops.offset(scenes[8], 2, 1)), size=None)
    pairs = prepared(tmp_path / "s").manifest.near_copies["test"].pairs
    assert [[key.rpartition("/")[2] for key in pair] for pair in pairs] == [
        ["resaved.jpg", "4.jpg"],
        ["shifted.jpg", "8.jpg"],
    ]
