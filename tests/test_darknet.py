"""Starting from darknet's yolov4.weights."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import build
from darknet_files import write_yolov4
from files import CAT, write, write_voc
from test_training import run_at

from yoloformer.model.darknet import read_darknet
from yoloformer.model.network import YoloFormer
from yoloformer.recipes import load_config
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location
from yoloformer.training.inheritance import config_for
from yoloformer.training.start import first_checkpoint

SIZE = 256
OPENCV = """
import cv2, numpy as np
net = cv2.dnn.readNetFromDarknet("yolov4.cfg", "yolov4.weights")
net.setInput(cv2.dnn.blobFromImage(np.load("image.npy"), 1 / 255))
np.savez("outputs.npz", *net.forward(["conv_138", "conv_149", "conv_160"]))
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    file = write_yolov4(tmp_path_factory.mktemp("darknet"), 80, SIZE)
    yield file
    file.unlink()


def test_the_import_computes_what_opencv_4_does(weights):
    if not (opencv := os.environ.get("YOLOFORMER_TEST_OPENCV4")):
        pytest.skip("set YOLOFORMER_TEST_OPENCV4 to a folder with OpenCV 4 (see docs/development.md)")
    assert weights.stat().st_size == 257_717_640  # as darknet's own file
    image = np.random.default_rng(0).integers(0, 256, (SIZE, SIZE, 3), np.uint8)
    np.save(weights.parent / "image.npy", image)
    subprocess.run(
        [sys.executable, "-c", OPENCV], cwd=weights.parent, env=os.environ | {"PYTHONPATH": opencv}, check=True
    )
    spec, tensors = read_darknet(Location.of(weights))
    network = YoloFormer(spec).eval()
    outputs = []
    network.load_state_dict(tensors)
    for layer in network.head.output:
        layer.register_forward_hook(lambda _, inputs, output: outputs.append(output.numpy()))
    with torch.no_grad():
        network(torch.from_numpy(image[None]))
    for ours, theirs in zip(outputs, np.load(weights.parent / "outputs.npz").values(), strict=True):
        assert theirs.std((2, 3)).mean() > 0.05 * np.abs(theirs).mean()
        np.testing.assert_allclose(ours, theirs, atol=0.002 * np.abs(theirs).max())


@pytest.mark.parametrize("attention", ["none", "sh"])
def test_all_is_loaded_but_the_replaced_blocks_and_new_classes(weights, tmp_path, attention):
    write_voc(tmp_path / "s", "a", [("tvmonitor", CAT[1]), ("platelet", CAT[1])])
    config = load_config("paper", {"init": str(weights), "model.attention": attention})
    first, notes = first_checkpoint(config, build(tmp_path / "s", tmp_path / "d"))
    note = " ".join(notes)
    theirs = read_darknet(Location.of(weights))[1]
    ours = first.state["network"]
    others = [name for name in ours if ours[name].is_floating_point() and "head.output" not in name]
    fresh = [name for name in others if name not in theirs or not torch.equal(ours[name], theirs[name])]
    assert fresh == [name for name in others if ".blocks." in name and attention == "sh"]
    assert torch.equal(ours["head.output.0.bias"][6], theirs["head.output.0.bias"][5 + 62])
    assert "1 of the 2 classes" in note and ("start anew" in note) == (attention == "sh")


def test_another_file_or_another_size_is_refused(weights, shapes, tmp_path, cli):
    with pytest.raises(UserError, match="truncated"):
        read_darknet(Location.of(write(tmp_path / "tiny.weights", bytes(1001))))
    command = ("train", shapes.location, "--out", tmp_path / "run", "--init", weights, "--mlflow", "false")
    assert cli(*command, "--model.size", "nano").refused("another network", "paper and none")


@pytest.mark.parametrize(("recipe", "attention", "upsample"), [(None, "none", "nearest"), ("paper", "sh", "bilinear")])
def test_the_file_gives_yolov4_unless_a_recipe_asks_for_its_blocks(weights, tmp_path, recipe, attention, upsample):
    model = config_for(run_at(tmp_path), recipe, {"init": str(weights)}).model
    assert (model.size, model.backbone, model.decoding) == ("paper", None, "darknet")
    assert (model.attention, model.upsample) == (attention, upsample)
