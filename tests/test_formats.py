"""Annotations as people really have them."""

import json
import unicodedata

import numpy as np
import pytest
from files import (
    CAT,
    CAT_BOX,
    bndbox,
    contents,
    counted,
    edit_json,
    sizes,
    voc_xml,
    write,
    write_coco,
    write_image,
    write_lists,
    write_voc,
)

ONE_CAT = [("cat", CAT_BOX)]
CAT_LINE = f"0 {25 / 80} {35 / 60} {30 / 80} {30 / 60}\n"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "my dätä"


@pytest.fixture
def refusal(cli, source, tmp_path):
    def check(*words):
        cli("prepare", source, "--out", tmp_path / "out").refused(*words)
        return not (tmp_path / "out").exists()

    return check


class TestVoc:
    def test_corners(self, source, prepared):
        boxes = [(1.5, 2.5, 30.25, 40.75), (0, 0, 85, 61), (30, 10, 20, 20), (7, 7, 7, 7), (90, 5, 99, 20)]
        write_voc(source, "a", [("cat", box) for box in boxes])
        dataset = prepared(source)
        assert contents(dataset) == {
            "a": [("cat", [0.5, 1.5, 30.25, 40.75]), ("cat", [0, 0, 80, 60]), ("cat", [19, 9, 30, 20])]
        }
        assert counted(dataset) == {"empty_box": 2, "clipped": 1, "swapped_corners": 1}
        assert dataset.manifest.findings["empty_box"].files == ["my dätä/JPEGImages/a.jpg"]

    @pytest.mark.parametrize("size", [None, (0, 0), (500, 375), ("", "wide")])
    def test_a_wrong_size_gives_way_to_the_images(self, source, prepared, size):
        write_voc(source, "a", size=size)
        dataset = prepared(source)
        assert [(row.width, row.height) for row in dataset.labels("train")] == [(80, 60)]
        assert (contents(dataset), counted(dataset)) == ({"a": ONE_CAT}, {"wrong_size": 1})

    def test_difficult(self, source, prepared):
        write_voc(source, "a", [CAT, *((*CAT, f"<difficult>{v}</difficult>") for v in ("Unspecified", 0, " 1 "))])
        assert next(prepared(source).labels("train")).difficult == [False, False, False, True]

    def test_a_part_is_not_an_object(self, source, prepared):
        part = f"<part><name>head</name>{bndbox((1, 1, 9, 9))}</part>"
        file = write_voc(source, "a", [(*CAT, part)])
        file.write_text(file.read_text().replace("</object>", part + "</object>"))
        assert contents(prepared(source)) == {"a": ONE_CAT}

    def test_the_image_is_found_by_stem_and_then_by_filename(self, source, prepared):
        write_voc(source, "a", suffix=".JPG", extra="<filename>b.jpg</filename>")
        write_image(source / "JPEGImages/b.2.png")
        write(source / "Annotations/other.xml", voc_xml([], extra=r"<filename>C:\old\b.2</filename>"))
        assert contents(prepared(source)) == {"a": ONE_CAT, "b.2": []}

    @pytest.mark.parametrize(
        ("encoding", "declared", "name"),
        [("utf-8-sig", None, "猫"), ("utf-16", "UTF-16", "猫"), ("gbk", "GBK", "猫"), ("latin-1", "ISO-8859-1", "é")],
    )
    def test_encodings(self, source, prepared, encoding, declared, name):
        header = f'<?xml version="1.0" encoding="{declared}"?>' if declared else ""
        write_voc(source, "a").write_bytes((header + voc_xml([(name, CAT[1])])).encode(encoding))
        assert prepared(source).manifest.classes == [name]

    def test_lists(self, source, prepared):
        for stem in ("a", "b c", "d", "unlisted"):
            write_voc(source, stem)
        write(source / "ImageSets/Main/train.txt", "\ufeffa  1\r\n\r\nb c\r\nnowhere\r\n")
        write(source / "ImageSets/Main/val.txt", "d.jpg -1")
        write(source / "ImageSets/Main/cat_train.txt", "unlisted 1")
        dataset = prepared(source)
        assert (set(contents(dataset)), set(contents(dataset, "val"))) == ({"a", "b c"}, {"d"})
        assert counted(dataset) == {"unlisted": 1, "no_annotation": 1}

    def test_trainval_is_all_training_data_only_beside_a_test_list(self, source, prepared):
        for year in ("VOC2007", "VOC2012"):
            for stem in "abc":
                write_voc(source / year, stem)
            write_lists(source / year, train="a", val="b", trainval="ab")
        write_lists(source / "VOC2007", test="c")
        assert sizes(prepared(source / "VOC2012")) == [1, 1, 0]
        assert sizes(prepared(source / "VOC2007")) == [2, 0, 1]
        assert sizes(prepared(source / "VOC2012", source / "VOC2007")) == sizes(prepared(source)) == [4, 0, 1]

    def test_xml_beside_the_images_in_split_folders(self, source, prepared):
        for split in ("train", "valid", "test"):
            write_image(source / split / "a.jpg")
            write(source / split / "a.xml", voc_xml([CAT]))
        write_image(source / "train/unlabelled.jpg")
        dataset = prepared(source)
        assert [next(dataset.labels(split)).path for split in ("val", "test")] == ["valid/a.jpg", "test/a.jpg"]
        assert counted(dataset) == {"no_annotation": 1}

    def test_litter_is_ignored_and_accents_match(self, source, prepared):
        write_image(source / "images" / unicodedata.normalize("NFD", "café 1.jpg"))
        write(source / "xml/café 1.xml", voc_xml([CAT]))
        for litter in ("images/._x.jpg", "xml/._café 1.xml", "images/Thumbs.db", ".DS_Store", "__MACOSX/a.xml"):
            write(source / litter, b"\0\5")
        dataset = prepared(source)
        assert (list(contents(dataset).values()), counted(dataset)) == ([ONE_CAT], {})

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            ("<annotation><object>", "not well-formed"),
            (voc_xml([("cat", (1, 1, "nan", 9))]), "<xmax>"),
            (voc_xml([(" ", CAT[1])]), "no <name>"),
            ('<!DOCTYPE a [<!ENTITY e "cat">]>' + voc_xml([CAT]).replace("cat", "&e;"), "entities"),
        ],
    )
    def test_a_broken_file_is_named(self, source, refusal, text, cause):
        write_voc(source, "a").write_text(text)
        assert refusal("a.xml", cause)

    def test_limits(self, source, refusal):
        file = write_voc(source, "a", [CAT] * 20_001)
        assert refusal("a.jpg", "20,000")
        with file.open("ab") as stream:
            stream.truncate(33 * 2**20)
        assert refusal("a.xml", "32 MiB")


class TestCoco:
    def test_ids_are_opaque_and_each_file_has_its_own_categories(self, source, prepared):
        file = write_coco(source, "train", {"a.jpg": [{"category_id": 0}, {"category_id": 7}]}, {0: "cat", 7: "dog"})
        edit_json(file, lambda d: [d["images"][0].update(id="x"), *(a.update(image_id="x") for a in d["annotations"])])
        write_coco(source, "val", {"a.jpg": [{"category_id": 7}]}, {7: "cat", 0: "dog"})
        dataset = prepared(source)
        assert contents(dataset) == {"a": [*ONE_CAT, ("dog", CAT_BOX)]}
        assert contents(dataset, "val") == {"a": ONE_CAT}
        assert [(row.path, row.image_id) for row in dataset.labels("val")] == [("val/a.jpg", "0")]

    def test_loose_json(self, source, prepared):
        loose = {"bbox": ["10", "20.0", 30, "30"], "category_id": "1", "image_id": 0.0, "iscrowd": "0"}
        file = write_coco(source, "train", {"sub\\a.jpg": [loose, {"bbox": []}, {"image_id": 99}], "b.jpg": []})
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
        write(source / "annotations/captions_train.json", '{"images": [], "annotations": [{"caption": ""}]}')
        write(source / "results.json", '[{"image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 1}]')
        for given in (source, file):
            dataset = prepared(given)
            assert contents(dataset) == {"a": ONE_CAT, "b": []}
            assert counted(dataset) == {"no_box": 1, "unknown_image_id": 1}

    def test_an_unknown_category_names_file_and_id(self, source, refusal):
        write_coco(source, "train", {"a.jpg": [{"category_id": 42}]})
        assert refusal("instances_train.json", "42")

    @pytest.mark.parametrize(("used", "classes"), [(1, ["cat", "unused"]), (0, ["pets", "cat", "unused"])])
    def test_roboflows_parent_is_a_class_only_if_used(self, source, prepared, used, classes):
        file = write_coco(source, "train", {"a.jpg": [{"category_id": used}]}, {0: "pets", 1: "cat", 2: "unused"})
        edit_json(file, lambda d: [c.update(supercategory="pets" if c["id"] else "none") for c in d["categories"]])
        file.rename(source / "train/_annotations.coco.json")
        assert prepared(source).manifest.classes == classes

    def test_crowds_and_areas_are_kept(self, source, prepared):
        write_coco(source, "train", {"a.jpg": [{"iscrowd": 1, "area": 123.5}, {}]})
        row = next(prepared(source).labels("train"))
        assert (row.crowd, row.area) == ([True, False], [123.5, 900])

    def test_a_missing_image_never_takes_its_namesake_from_another_split(self, source, prepared):
        for split in ("train", "val"):
            write_coco(source, split, {"a.jpg": [{}], "b.jpg": [{}]})
        (source / "val/b.jpg").unlink()
        dataset = prepared(source)
        assert (sizes(dataset), counted(dataset)) == ([2, 1, 0], {"missing_image": 1})

    def test_a_file_name_cannot_leave_the_source_but_a_linked_folder_works(self, source, prepared, tmp_path):
        private = write_image(tmp_path / "private.jpg")
        file = write_coco(source, "train", {"a.jpg": [{}]})
        escapes = [{"id": 5, "file_name": "../../private.jpg"}, {"id": 6, "file_name": str(private)}]
        edit_json(file, lambda document: document["images"].extend(escapes))
        (source / "train").rename(tmp_path / "elsewhere")
        (source / "train").symlink_to(tmp_path / "elsewhere")
        (source / "circle").symlink_to(source)
        dataset = prepared(source)
        assert (contents(dataset), counted(dataset)) == ({"a": ONE_CAT}, {"missing_image": 2})

    def test_train_only(self, source, prepared):
        for split in ("train", "val"):
            write_coco(source, split, {f"{number}.jpg": [{}] for number in range(5)})
        assert sizes(prepared("--train-only", source, "--val-fraction", 0.5)) == [10, 0, 0]


class TestYolo:
    @staticmethod
    def write(source, labels, names="names: [cat, dog]", split="train"):
        write(source / "data.yaml", f"train: ../train/images\nval: ../valid/images\n{names}\n")
        for stem, text in labels.items():
            write_image(source / split / "images" / f"{stem}.jpg")
            if text is not None:
                write(source / split / "labels" / f"{stem}.txt", text)

    @pytest.mark.parametrize("names", ["names: [cat, no, 7]", "names:\n  2: 7\n  0: cat\n  1: no"])
    def test_names_and_splits_from_yaml(self, source, prepared, names):
        for split in ("train", "val"):
            self.write(source, {"a": CAT_LINE}, names, split)
        for given in (source, source / "data.yaml"):
            dataset = prepared(given)
            assert dataset.manifest.classes == ["cat", "no", "7"]
            assert contents(dataset) == contents(dataset, "val") == {"a": ONE_CAT}

    @pytest.mark.parametrize("file", ["classes.txt", "obj.names"])
    def test_labels_beside_the_images(self, source, prepared, file):
        write(source / file, "cat\r\ndog\r\n\r\n")
        write_image(source / "a.jpg")
        write(source / "a.txt", CAT_LINE)
        write(source / "stray.txt", CAT_LINE)
        dataset = prepared(source)
        assert (contents(dataset), counted(dataset)) == ({"a": ONE_CAT}, {"unclaimed_labels": 1})

    def test_a_yaml_that_keeps_its_data_elsewhere(self, source, prepared, tmp_path):
        for split in ("train", "val"):
            write_image(source / "images" / split / "a.jpg")
            write(source / "labels" / split / "a.txt", CAT_LINE * (1 + (split == "val")))
        settings = {"path": str(source), "train": "images/train", "val": ["images/val"], "names": ["cat"]}
        dataset = prepared(write(tmp_path / "configs/pets.yaml", json.dumps(settings)))
        assert (contents(dataset), contents(dataset, "val")) == ({"a": ONE_CAT}, {"a": ONE_CAT * 2})

    def test_kinds_of_line(self, source, prepared):
        lines = f"1 0.1 0.2 0.5 0.1 0.25 0.5\n\n{CAT_LINE.strip()}\t0.93\r\n0 0.52 0.5 1.0 0.5"
        self.write(source, {"a": lines, "empty": "", "absent": None})
        dataset = prepared(source)
        found = [("dog", [8, 6, 40, 30]), *ONE_CAT, ("cat", [1.6, 15, 80, 45])]
        assert contents(dataset) == {"a": found, "empty": [], "absent": []}
        assert counted(dataset) == {"confidence_column": 1, "clipped": 1, "no_label_file": 1}

    @pytest.mark.parametrize(
        ("line", "cause"),
        [("0 25 35 30 30", "pixels"), ("2 .5 .5 .1 .1", "class 2"), ("-1 .5 .5 .1 .1", "class -1"), ("0 .5", "four")],
    )
    def test_a_bad_line_is_named(self, source, refusal, line, cause):
        self.write(source, {"a": CAT_LINE + line})
        assert refusal("a.txt, line 2", cause)

    def test_no_label_file_at_all(self, source, refusal):
        self.write(source, {"a": None})
        assert refusal("No image", "label file")


@pytest.mark.parametrize("seed", range(3))
def test_the_three_formats_give_the_same_boxes(tmp_path, prepared, seed):
    rng = np.random.default_rng(seed)
    low = rng.uniform(0, (50, 30), (8, 2)).round(2)
    size = rng.uniform(3, 30, (8, 2)).round(2)
    write_voc(tmp_path / "voc", "a", [("cat", box) for box in np.hstack([low + 1, low + size]).tolist()])
    write_coco(tmp_path / "coco", "train", {"a.jpg": [{"bbox": box} for box in np.hstack([low, size]).tolist()]})
    shares = np.hstack([low + size / 2, size]) / [80, 60, 80, 60]
    TestYolo.write(tmp_path / "yolo", {"a": "\n".join("0 " + " ".join(map(str, row)) for row in shares.tolist())})
    expected = {"a": [("cat", box) for box in np.hstack([low, low + size]).round(4).tolist()]}
    assert [contents(prepared(tmp_path / name)) for name in ("voc", "coco", "yolo")] == [expected] * 3


def test_what_is_not_a_source_is_refused(source, refusal):
    assert refusal(source, "does not exist")
    write(source / "notes.txt", "")
    assert refusal("no images")
    write_image(source / "a.jpg")
    assert refusal("no labels")
    write_voc(source / "one", "a")
    write_coco(source / "two", "train", {"a.jpg": [{}]})
    assert refusal("COCO and VOC")


def test_coco_files_as_data_frames_and_failed_exports_leave_them(tmp_path, prepared, cli):
    source = tmp_path / "s"
    command = ("prepare", tmp_path / "s", "--out", tmp_path / "d")
    write_coco(source, "train", {"a.jpg": [{"iscrowd": 1.0}, {"iscrowd": 0.0}]}, {1: "cat\0"})
    dataset = prepared(source)
    assert dataset.manifest.classes == ["cat"] and next(dataset.labels("train")).crowd == [True, False]
    write_coco(source, "train", {"a.jpg": [{}]}, {1: " "})
    assert cli(*command).refused("without a name")
    write(source / "annotations/instances_val.json", "")
    assert cli(*command).refused("instances_val.json is empty")
