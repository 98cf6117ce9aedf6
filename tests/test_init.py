"""`--init`, and the architecture that a weights file carries."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from conftest import build
from files import CAT, write, write_voc
from test_model import network
from test_training import run_at
from trainers import randomize

import yoloformer
from tune.definition import Design
from tune.record import plan_sweep
from yoloformer.model import sizes
from yoloformer.model.network import YoloFormer
from yoloformer.model.weights import load_network, save_weights
from yoloformer.support.storage import Location
from yoloformer.training.inheritance import config_for
from yoloformer.training.start import first_checkpoint

UNUSUAL = {"attention": "mb", "gate_ratio": 0.25, "anchors": "darknet", "decoding": "darknet", "upsample": "bilinear"}
IMAGES = torch.randint(0, 256, (2, 64, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def saved(file, classes, shake_shake=False, **model):
    spec = network(**model).spec.model_copy(update={"classes": classes, "shake_shake": shake_shake})
    earlier = YoloFormer(spec).eval()
    randomize(earlier.state_dict())
    save_weights(Location.of(file), spec, earlier.state_dict())
    return earlier


def started(dataset, file, recipe=None, **flags):
    config = config_for(run_at(file.parent / "new"), recipe, {"init": str(file), **flags})
    first, notes = first_checkpoint(config, dataset)
    model = YoloFormer(first.spec).eval()
    model.load_state_dict(first.state["network"])
    return model, config, " ".join(notes)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "earlier.safetensors"


@pytest.mark.parametrize("recipe", [None, "scratch", "paper"])
def test_under_any_recipe_and_table_of_sizes_a_run_starts_as_the_very_model(shapes, file, monkeypatch, recipe):
    earlier = saved(file, shapes.classes, shake_shake=True, **UNUSUAL)
    monkeypatch.setitem(sizes.PRESETS.sizes, "nano", sizes.PRESETS.sizes["small"])
    monkeypatch.setitem(sizes.PRESETS.gates, "mb", sizes.PRESETS.gates["mh"])
    monkeypatch.setitem(sizes.PRESETS.centre_scales, "darknet", (1, 1, 1))
    model, config, notes = started(shapes, file, recipe)
    torch.testing.assert_close(model.predict(IMAGES), earlier.predict(IMAGES), rtol=0, atol=0)
    torch.testing.assert_close(load_network(Location.of(file))(IMAGES), earlier(IMAGES), rtol=0, atol=0)
    assert config.loss.assigner == "best_anchor" and "differs" not in notes and "anew" not in notes


def test_other_anchors_are_said_and_leave_every_box_where_it_was(shapes, file):
    earlier = saved(file, shapes.classes, anchors="darknet")
    model, _, notes = started(shapes, file, **{"model.anchors": "kmeans"})
    assert not torch.allclose(model.head.anchors, earlier.head.anchors, rtol=0.1)
    torch.testing.assert_close(model.predict(IMAGES), earlier.predict(IMAGES), rtol=1e-4, atol=1e-3)
    assert "--model.anchors was darknet and is now kmeans" in notes


def test_flags_and_a_recipe_file_win_and_the_difference_is_said(shapes, file, tmp_path):
    saved(file, shapes.classes, shake_shake=True, **UNUSUAL)
    recipe = write(tmp_path / "r.yaml", "recipe: scratch\nmodel: {decoding: wide}")
    model, config, notes = started(shapes, file, str(recipe), **{"model.attention": "mh"})
    assert model.spec.architecture.backbone.attention.heads == 4 and model.head.centre_scales == (2, 2, 2)
    assert (config.model.gate_ratio, config.regularizer.shake_shake, config.loss.assigner) == (0.25, False, "dynamic")
    assert "--model.decoding was darknet and is now wide" in notes and "start anew" in notes
    with pytest.raises(yoloformer.UserError, match=r"another network.*Drop --model\.size"):
        started(shapes, file, **{"model.size": "small"})


def test_classes_are_matched_by_name_and_new_ones_start_anew(shapes, file, tmp_path):
    earlier = saved(file, shapes.classes)
    write_voc(tmp_path / "s", "a", [CAT, ("Triangle", CAT[1])])
    model, _, notes = started(build(tmp_path / "s", tmp_path / "d"), file)
    torch.testing.assert_close(model(IMAGES).classes[..., 1], earlier(IMAGES).classes[..., 2])
    assert "1 of the 2 classes" in notes and not model.head.class_output[0].bias.view(3, 2)[:, 0].any()


def test_a_run_and_a_sweep_keep_the_architecture_when_the_file_has_gone(shapes, file, tmp_path):
    saved(file, shapes.classes, **UNUSUAL)
    settings = {"init": file, "image_size": 64, "epochs": 1, "mlflow": False}
    first = yoloformer.train(shapes, out=tmp_path / "run", **settings)
    design = Design.read({"arms": {"same": {}, "other": {"model.attention": "sh"}}}, None, {"init": str(file)})
    out = Location.of(tmp_path / "sweep")
    sweep, trials = plan_sweep(design, shapes, 1, out)
    sweep.write(out)
    shutil.move(file, tmp_path / "elsewhere")
    assert yoloformer.train(shapes, out=first, **settings).config == first.config
    assert plan_sweep(design, shapes, 1, out)[1] == trials
    assert [(trial.config.model.attention, trial.config.model.decoding) for trial in trials] == [
        ("mb", "darknet"),
        ("sh", "darknet"),
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda document: document.update(version=3), "newer yoloformer"),
        (lambda document: document["blueprint"]["architecture"]["backbone"].update(widths=[10**6] * 3), "is damaged"),
        (lambda document: document["blueprint"]["architecture"]["backbone"].update(widths=[8, 9, 10]), "is damaged"),
        (lambda document: document["blueprint"]["architecture"]["backbone"]["attention"].update(heads=0), "is damaged"),
        (lambda document: document["blueprint"]["architecture"]["backbone"]["attention"].update(name="os"), "added"),
        (lambda document: document["blueprint"].update(anchors=[]), "is damaged"),
        (lambda document: document["blueprint"].pop("architecture"), "is damaged"),
    ],
)
def test_a_description_that_is_not_ours_is_refused(file, change, words):
    saved(file, ["cat"])
    with safetensors.safe_open(file, "pt") as opened:
        document = json.loads(opened.metadata()["yoloformer"])
    change(document)
    changed = file.with_name("changed.safetensors")
    safetensors.torch.save_file(safetensors.torch.load_file(file), changed, {"yoloformer": json.dumps(document)})
    with pytest.raises(yoloformer.UserError, match=words):
        yoloformer.Detector.load(changed)
