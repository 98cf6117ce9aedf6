"""Boxes that are turned, swapped, in other units, or drawn on other pixels than the file now has."""

import math

import numpy as np
import pytest
from files import CAT, CAT_BOX, contents, counted, encoded, picture, write, write_coco, write_image, write_voc
from PIL import ExifTags, Image
from test_formats import CAT_LINE, ONE_CAT

from yoloformer.formats.record import turned_bounds


@pytest.fixture
def source(tmp_path):
    return tmp_path / "s"


@pytest.fixture
def refusal(cli, source, tmp_path):
    return lambda *words: cli("prepare", source, "--out", tmp_path / "out").refused(*words)


def write_yolo(source, line, settings=""):
    write_image(source / "images/a.jpg")
    write(source / "labels/a.txt", line)
    write(source / "data.yaml", f"train: images\nnames: [cat]\n{settings}")


@pytest.mark.parametrize("seed", range(5))
def test_turned_bounds_are_those_of_the_turned_corners(seed):
    x, y, width, height, angle = np.random.default_rng(seed).uniform(-9, 9, 5)
    corners = complex(x, y) + np.exp(1j * angle) * (np.array([1, 1, -1, -1]) * width + np.array([1j, -1j] * 2) * height)
    expected = corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()
    assert turned_bounds((x - width, y - height, x + width, y + height), angle) == pytest.approx(expected)


def test_rotated_boxes(tmp_path, prepared):
    write_coco(tmp_path / "coco", "train", {"a.jpg": [{"bbox": [20, 25, 40, 10], "attributes": {"rotation": 90}}]})
    rotation = "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes>"
    write_voc(tmp_path / "cvat", "a", [("cat", (21, 26, 60, 35), rotation)])
    turned = f"<robndbox><cx>40</cx><cy>30</cy><w>40</w><h>10</h><angle>{math.pi / 2}</angle></robndbox>"
    write_voc(tmp_path / "rolabelimg", "a", [(*CAT, turned)])
    for name in ("coco", "cvat", "rolabelimg"):
        dataset = prepared(tmp_path / name)
        assert (contents(dataset), counted(dataset)) == ({"a": [("cat", [35, 10, 45, 50])]}, {"rotated": 1})


@pytest.mark.parametrize(
    ("more", "settings"),
    [
        ("0.2 0.4 0.3 0.5", "kpt_shape: [2, 2]"),
        ("0.2 0.4 2 0 0 0", ""),
        ("0.2 0.4 2", ""),
        ("17", ""),
        ("0.9 17", ""),
        ("0.9 1", ""),
    ],
)
def test_keypoints_and_track_ids_are_no_part_of_the_box(source, prepared, more, settings):
    write_yolo(source, f"{CAT_LINE.strip()} {more}", settings)
    assert contents(prepared(source)) == {"a": ONE_CAT}


def test_swapped_corners_are_sorted(tmp_path, prepared):
    write_voc(tmp_path / "voc", "a", [("cat", (40, 21, 11, 50))])
    write_coco(tmp_path / "coco", "train", {"a.jpg": [{"bbox": [40, 50, -30, -30]}]})
    for name in ("voc", "coco"):
        dataset = prepared(tmp_path / name)
        assert (contents(dataset), counted(dataset)) == ({"a": ONE_CAT}, {"swapped_corners": 1})


@pytest.mark.parametrize(("bbox", "words"), [([0.1, 0.2, 0.3, 0.4], "shares"), ([40, 30, 70, 55], "x0, y0, x1, y1")])
def test_coco_boxes_of_another_kind_are_refused(source, refusal, bbox, words):
    write_coco(source, "train", {"a.jpg": [{"bbox": bbox}] * 3})
    assert refusal(words)


def test_an_image_whose_every_box_is_dropped_is_no_background(source, prepared):
    images = {"empty.jpg": [{"bbox": [5, 5, 0, 9]}], "boxless.jpg": [{"bbox": []}], "cat.jpg": [{}], "ground.jpg": []}
    write_coco(source, "train", images)
    dataset = prepared(source)
    assert contents(dataset) == {"cat": ONE_CAT, "ground": []} and counted(dataset)["no_usable_box"] == 2


class TestResized:
    @pytest.mark.parametrize("factor", [2, 0.5])
    def test_boxes_follow_their_image_even_where_it_alone_could_not_tell(self, source, prepared, factor):
        boxes = {"a": CAT_BOX, "b": CAT_BOX, "small": [2, 4, 12, 16]}
        for stem, (x0, y0, x1, y1) in boxes.items():
            corners = (factor * x0 + 1, factor * y0 + 1, factor * x1, factor * y1)
            write_voc(source, stem, [("cat", corners)], size=(80 * factor, 60 * factor))
        dataset = prepared(source)
        assert contents(dataset) == {stem: [("cat", box)] for stem, box in boxes.items()}
        assert counted(dataset) == {"resized": 3}

    @pytest.mark.parametrize(("size", "box"), [((100, 75), CAT[1]), ((160, 60), (101, 21, 160, 50))])
    def test_what_cannot_be_told_is_asked(self, source, prepared, refusal, size, box):
        write_voc(source, "a", [("cat", box)], size=size)
        assert refusal("a.jpg is 80x60", "--resized")
        scale = np.tile(np.divide((80, 60), size), 2)
        expected = (np.subtract(box, (1, 1, 0, 0)) * scale).round(4).tolist()
        assert contents(prepared(source, "--resized")) == {"a": [("cat", expected)]}

    def test_a_wrong_size_can_be_stated(self, source, prepared):
        write_voc(source, "a", size=(100, 75))
        assert contents(prepared(source, "--resized", "false")) == {"a": ONE_CAT}


@pytest.mark.parametrize(("size", "cause"), [((80, 60), "not_turned"), ((60, 80), "turned")])
def test_an_upside_down_image_is_read_as_its_neighbours_show_the_tool_did(source, prepared, size, cause):
    for stem, orientation, own_size in (("a", 6, size), ("b", 3, (80, 60))):
        tags = Image.Exif()
        tags[ExifTags.Base.Orientation] = orientation
        write_voc(source, stem, image=encoded(picture(stem), exif=tags), size=own_size)
    assert counted(prepared(source)) == {cause: 2}
