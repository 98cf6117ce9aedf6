"""A label is never put on the wrong picture."""

import json

import pytest
from files import CAT, CAT_BOX, counted, sizes, voc_xml, write, write_coco, write_image
from test_formats import CAT_LINE

from yoloformer.formats import pairing
from yoloformer.formats.listing import Listing
from yoloformer.support.storage import Location

FORMATS = pytest.mark.parametrize("kind", ["voc", "coco", "yolo"])


def label(source, kind, folder, names):
    """One cat for each of `names`, in annotation files in `folder`."""
    if kind == "coco":
        document = {
            "images": [{"id": number, "file_name": name} for number, name in enumerate(names)],
            "annotations": [{"image_id": n, "category_id": 1, "bbox": [10, 20, 30, 30]} for n in range(len(names))],
            "categories": [{"id": 1, "name": "cat"}],
        }
        write(source / folder / "result.json", json.dumps(document))
        return
    for name in names:
        stem = name.rpartition(".")[0]
        if kind == "voc":
            write(source / folder / f"{stem}.xml", voc_xml([CAT], extra=f"<filename>{name}</filename>"))
        else:
            write(source / folder / f"{stem}.txt", CAT_LINE)
            write(source / "classes.txt", "cat")


def fill(source, folders, names):
    for folder in folders:
        for name in names:
            write_image(source / folder / name)


def paths(dataset):
    rows = list(dataset.labels("train"))
    assert all(row.boxes == [pytest.approx(CAT_BOX)] for row in rows)
    return sorted(row.path for row in rows)


@FORMATS
@pytest.mark.parametrize("photos", ["JPEGImages", "raw"])
@pytest.mark.parametrize("other", ["AnnotationsVisualization", "masks", "aaa_vis"])
def test_photographs_win_and_a_missing_one_is_not_replaced_by_its_mask(tmp_path, prepared, kind, photos, other):
    names = ["a.jpg", "b.jpg", "c.jpg"]
    fill(tmp_path / "s", [photos, other], names)
    label(tmp_path / "s", kind, "annotations", names)
    assert paths(prepared(tmp_path / "s")) == [f"{photos}/{name}" for name in names]
    (tmp_path / "s" / photos / "a.jpg").unlink()
    assert paths(prepared(tmp_path / "s")) == [f"{photos}/{name}" for name in names[1:]]


@FORMATS
@pytest.mark.parametrize("layout", [("images/{}", "labels/{}"), ("{}/img1", "{}/gt"), ("{}", "{}")])
def test_each_clip_keeps_its_own_frames(tmp_path, prepared, kind, layout):
    names = ["0.jpg", "1.jpg"]
    for clip in ("day", "night", "rain"):
        fill(tmp_path / "s", [layout[0].format(clip)], names)
        label(tmp_path / "s", kind, layout[1].format(clip), names)
    (tmp_path / "s" / layout[0].format("rain") / "1.jpg").unlink()
    expected = [f"{layout[0].format(clip)}/{name}" for clip in ("day", "night", "rain") for name in names]
    assert paths(prepared(tmp_path / "s")) == expected[:-1]


def test_a_coco_file_is_named_for_its_subset(tmp_path, prepared):
    for subset in ("day", "night"):
        write_coco(tmp_path / "s", subset, {"0.jpg": [{}]})
    assert paths(prepared(tmp_path / "s")) == ["day/0.jpg", "night/0.jpg"]


@FORMATS
def test_the_extension_decides_where_the_format_gives_one(tmp_path, prepared, cli, kind):
    fill(tmp_path / "s", ["images"], ["a.jpg", "a.png"])
    label(tmp_path / "s", kind, "labels", ["a.png"])
    if kind == "yolo":
        assert cli("prepare", tmp_path / "s", "--out", tmp_path / "d").refused("a.txt", "a.jpg", "a.png")
    else:
        assert paths(prepared(tmp_path / "s")) == ["images/a.png"]


@FORMATS
def test_a_tie_shows_both_files(tmp_path, cli, kind):
    fill(tmp_path / "s", ["left", "right"], ["a.jpg"])
    label(tmp_path / "s", kind, "labels", ["a.jpg"])
    assert cli("prepare", tmp_path / "s", "--out", tmp_path / "d").refused("left/a.jpg", "right/a.jpg")


@pytest.mark.parametrize("kind", ["voc", "yolo"])
def test_so_do_two_labels_for_one_image(tmp_path, cli, kind):
    fill(tmp_path / "s", ["images"], ["a.jpg"])
    for version in ("first", "second"):
        label(tmp_path / "s", kind, version, ["a.jpg"])
    assert cli("prepare", tmp_path / "s", "--out", tmp_path / "d").refused("first/a.", "second/a.")


@FORMATS
def test_a_percent_encoded_name(tmp_path, prepared, kind):
    fill(tmp_path / "s", ["images"], ["café 1.jpg"])
    label(tmp_path / "s", kind, "labels", ["caf%C3%A9%201.jpg"])
    assert paths(prepared(tmp_path / "s")) == ["images/café 1.jpg"]


def test_exports_side_by_side_are_sources_with_their_own_class_lists(tmp_path, prepared):
    for task, names, line in (("one", "cat\ndog", CAT_LINE), ("two", "dog\ncat", "1" + CAT_LINE[1:])):
        fill(tmp_path / "s" / task, ["obj_train_data"], ["0.jpg"])
        write(tmp_path / "s" / task / "obj_train_data/0.txt", line)
        write(tmp_path / "s" / task / "obj.names", names)
        write(tmp_path / "s" / task / "train.txt", "data/obj_train_data/0.jpg")
    train = prepared(tmp_path / "s").manifest.splits["train"]
    assert (train.images_by_source, train.boxes_by_class) == ({"one": 1, "two": 1}, {"cat": 2})


def test_a_yaml_may_list_image_files(tmp_path, prepared):
    fill(tmp_path / "s", ["images"], ["a.jpg", "b.jpg"])
    label(tmp_path / "s", "yolo", "labels", ["a.jpg", "b.jpg"])
    write(tmp_path / "s/data.yaml", "train: [images/a.jpg]\nnames: [cat]")
    dataset = prepared(tmp_path / "s")
    assert (sizes(dataset), counted(dataset)) == ([1, 0, 0], {"unlisted": 1})


@pytest.mark.parametrize("layout", [("images/{}", "labels/{}"), ("{}/img1", "{}/gt")])
def test_ten_times_the_clips_take_ten_times_the_work(tmp_path, monkeypatch, layout):
    looked_at = []
    subset_of = pairing._subset_of
    monkeypatch.setattr(pairing, "_subset_of", lambda path: looked_at.append(path) or subset_of(path))
    work = []
    for clips in (10, 100):
        frames = [(clip, frame) for clip in range(clips) for frame in range(3)]
        images = [f"{layout[0].format(clip)}/{frame}.jpg" for clip, frame in frames]
        for image in images:
            write(tmp_path / f"{clips}" / image, "")
        labels = [pairing.Label(f"{layout[1].format(clip)}/{frame}.txt", f"{frame}") for clip, frame in frames]
        looked_at.clear()
        assert pairing.pair(Listing(Location.of(tmp_path / f"{clips}")), labels) == images
        work.append(len(looked_at))
    assert work[1] == 10 * work[0]
