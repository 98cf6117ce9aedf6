"""Exports, against PyTorch."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest
import ray
from files import picture, write
from servers import ROOT
from test_inference import assert_same_detections

from pipelines import cluster
from yoloformer import Detector, UserError
from yoloformer.__main__ import main
from yoloformer.inference.export import check
from yoloformer.support.images import decode_stored, resize


@pytest.fixture(scope="module")
def exported(trained, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    kinds = {
        "nms.onnx": ("onnx", "--nms"),
        "half.onnx": ("onnx", "--half"),
        "float": ("openvino",),
        "int8.xml": ("openvino", "--int8", str(shapes.location)),
    }
    for name, flags in kinds.items():
        assert main(["export", str(trained), "--out", str(folder / name), "--format", *flags]) == 0
    return folder


@pytest.mark.parametrize("name", ["nms.onnx", "float"])
@pytest.mark.parametrize("size", [None, 96])
def test_a_float_export_finds_what_pytorch_finds(trained, exported, shapes, name, size):
    photo = decode_stored(next(shapes.rows("test")).image)
    nothing = np.asarray(picture(0, 80, 80))  # not blank, where rounding would decide between equal boxes
    pictures = [photo, nothing, resize(photo, 100, 100), resize(photo, 640, 360)]
    ours, theirs = (Detector.load(model, image_size=size) for model in (trained, exported / name))
    for batch in (*([one] for one in pictures), pictures[2:]):
        for one, other in zip(ours.detect(batch, 0.05), theirs.detect(batch, 0.05), strict=True):
            assert_same_detections(one.as_json()["detections"], other.as_json()["detections"], pixels=0.05)
    assert len(theirs(photo, 0.05))


@pytest.mark.parametrize(
    ("name", "within"), [("nms.onnx", 0.001), ("half.onnx", 0.02), ("float", 0.001), ("int8.xml", 0.05)]
)
def test_eval_takes_each_export(trained, exported, shapes, cli, name, within):
    command = ("eval", shapes.location, "--split", "train", "--json", "--model")
    ours, theirs = (cli(*command, model).json["voc"] for model in (trained, exported / name))
    assert ours > 0.1 and theirs == pytest.approx(ours, abs=within)


def test_ray_predict_leaves_the_gpus_alone_for_an_export_that_cannot_use_them(
    exported, shapes, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(ray, "init", partial(ray.init, num_gpus=1))
    with cluster.connected():
        assert ray.cluster_resources()["GPU"] == 1
        for name in ("nms.onnx", "float"):
            command = ("predict", exported / name, shapes.location, "--out", tmp_path / name, "--engine", "ray")
            assert "in 5 images" in cli(*command).out
            assert cli(*command, "--device", "cuda").refused("--device cpu")


def test_the_graph_has_no_norm_and_no_path_and_fewer_bits_make_a_smaller_file(exported):
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(exported / "nms.onnx").graph.node}
    onnx.checker.check_model(exported / "nms.onnx", full_check=True)
    sizes = {
        name: (exported / name).stat().st_size for name in ("nms.onnx", "half.onnx", "float/model.bin", "int8.bin")
    }
    assert sizes["half.onnx"] < 0.6 * sizes["nms.onnx"] and sizes["int8.bin"] < 0.35 * sizes["float/model.bin"]
    assert not any(str(ROOT).encode() in file.read_bytes() for file in exported.rglob("*.*"))


def test_the_docs_script_needs_nothing_of_ours(trained, exported, shapes, tmp_path):
    pixels = resize(decode_stored(next(shapes.rows("test")).image), 120, 90)
    expected = Detector.load(trained)(pixels)
    expected[:0].save(tmp_path / "photo.png")
    blocked = "import runpy, sys; sys.modules.update(dict.fromkeys(['torch', 'cv2', 'yoloformer'])); sys.argv.pop(0); "
    script = ROOT / "docs/examples/onnx_detect.py"
    command = [sys.executable, "-c", blocked + "runpy.run_path(sys.argv[0], run_name='__main__')", script]
    output = subprocess.check_output([*command, exported / "nms.onnx", tmp_path / "photo.png"], text=True)
    assert len(expected)
    found = list(map(json.loads, output.splitlines()))
    # The script resizes in floats and OpenCV in fixed point, so their pixels differ by a level.
    assert_same_detections(found, expected.as_json()["detections"], pixels=0.5, score=5e-3)


def test_the_check_refuses_an_export_that_computes_something_else(trained, exported):
    reference, export = (Detector.load(model).backend for model in (trained, exported / "nms.onnx"))
    reference.network.head.anchors *= 1.02
    with pytest.raises(UserError, match="not saved"):
        check.check_outputs(reference, export, half=False)


def test_mistakes(trained, exported, shapes, tmp_path, cli, monkeypatch):
    command = ("export", trained, "--format", "onnx", "--out")
    own = write(tmp_path / "own.onnx", "someone's file")
    assert cli(*command, own).refused("would be overwritten")
    assert cli(*command, tmp_path / "a.xml").refused(".onnx")
    assert cli(*command, tmp_path, "--int8", shapes.location).refused("--format openvino")
    assert cli("export", exported / "float", *command[2:], tmp_path).refused("is an export")
    assert cli("eval", shapes.location, "--model", own).refused("not a yoloformer model")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert cli(*command, tmp_path).refused("pip install", "onnxruntime")
    assert cli("eval", shapes.location, "--model", exported / "nms.onnx").refused("pip install", "onnxruntime")
