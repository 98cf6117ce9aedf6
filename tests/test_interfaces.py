"""A backbone and a head that the library has never seen, through training, scoring, transfer and export."""

import pytest
import torch
from test_training import losses
from torch import nn
from torch.nn import functional
from trainers import take_step, trainer_and_batches

import yoloformer
from yoloformer.model import network
from yoloformer.model.backbones.base import Backbone
from yoloformer.model.heads.base import Head, LossSums
from yoloformer.model.parameters import Role, parameter_groups
from yoloformer.training import start


class Patches(Backbone):
    def __init__(self, model):
        super().__init__(model.architecture.backbone)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(3, width, stride, stride), nn.BatchNorm2d(width))
            for stride, width in zip(self.spec.strides, self.spec.widths, strict=True)
        )

    def forward(self, images, noise):
        return [layer(images) for layer in self.layers]

    def parts(self):
        return list(self.layers)

    def parameter_groups(self):
        return parameter_groups(self, Role.BOUNDARY, self.layers)


class Centres(Head):
    """No anchors and no objectness: each cell of the finest map has class scores and the side of a square."""

    loss_names = ("heat", "side")

    def __init__(self, model):
        super().__init__(model)
        self.last = nn.Linear(model.architecture.backbone.widths[0] // 2, 1 + len(model.classes))

    def forward(self, neck, backbone, drop=()):
        return (self.last((neck[0] + neck[2].mean()).permute(0, 2, 3, 1)).float(),)

    def decode(self, outputs):
        (cells,) = outputs
        grid = torch.meshgrid(torch.arange(cells.shape[2]), torch.arange(cells.shape[1]), indexing="xy")
        centres = (torch.stack(grid, -1) + 0.5) * self.strides[0]
        half = 8 * cells[..., :1].exp()
        return torch.cat([centres - half, centres + half], -1).flatten(1, 2), cells[..., 1:].sigmoid().flatten(1, 2)

    def loss(self, outputs, targets, image_size, config):
        (cells,) = outputs
        x, y = ((targets.boxes[:, :2] + targets.boxes[:, 2:]) / 2 / self.strides[0]).long().unbind(1)
        wanted = torch.zeros_like(cells[..., 1:]).index_put((targets.images, y, x, targets.labels), torch.ones(()))
        heat = functional.binary_cross_entropy_with_logits(cells[..., 1:], wanted, reduction="none").sum((1, 2, 3))
        error = (cells[targets.images, y, x, 0] - ((targets.boxes[:, 2] - targets.boxes[:, 0]) / 16).log()).abs()
        side = torch.zeros_like(heat).index_add(0, targets.images, error)
        return LossSums(torch.stack([heat, side], 1), wanted.sum((1, 2, 3)))

    def parameter_groups(self):
        return parameter_groups(self, Role.BOUNDARY, [self.last])

    def transfer(self, earlier, tensors, sources):
        return dict(tensors)


@pytest.fixture
def _other_parts(monkeypatch):
    """As the two `match` statements would choose them."""
    monkeypatch.setattr(network, "build_backbone", Patches)
    for module in (network, start):
        monkeypatch.setattr(module, "head_class", lambda _: Centres)


@pytest.mark.usefixtures("_other_parts")
def test_they_train_resume_from_a_run_and_export(shapes, tmp_path):
    settings = {"recipe": "scratch", "image_size": 64, "batch_size": 6, "mlflow": False, "device": "cpu"}
    run = yoloformer.train(shapes, out=tmp_path / "a", epochs=10, **settings)
    row = next(row for row in run.metrics() if "loss" in row)
    assert row["loss"] == pytest.approx(row["loss/heat"] + row["loss/side"]) and "loss/objectness" not in row
    yoloformer.train(shapes, out=tmp_path / "b", epochs=1, init=run, **settings)
    assert losses(tmp_path / "b")[0] < 0.7 * losses(run)[0]
    exported = yoloformer.export(run, format="onnx", out=tmp_path / "export")
    assert yoloformer.evaluate(shapes, model=exported).voc == pytest.approx(run.scores["test"].voc, abs=0.01)


@pytest.mark.usefixtures("_other_parts")
@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
@pytest.mark.parametrize("l2_linear", [None, False])
def test_a_linear_layers_weight_decays_and_its_bias_does_not(shapes, optimizer, l2_linear):
    layers = []
    for l2 in (0, 0.5):
        settings = {"optimizer.name": optimizer, "regularizer.l2": l2, "regularizer.l2_linear": l2_linear}
        trainer, batches = trainer_and_batches(shapes, **settings)
        take_step(trainer, batches, 50)
        layers.append(trainer.network.head.last)
    assert torch.equal(layers[0].weight, layers[1].weight) == (l2_linear is False)
    assert torch.equal(layers[0].bias, layers[1].bias)


@pytest.mark.parametrize("recipe", ["finetune", "scratch"])
def test_every_trained_parameter_has_one_optimizer_and_muon_only_hidden_kernels(shapes, recipe):
    trainer, _ = trainer_and_batches(shapes, recipe)
    names = {parameter: name for name, parameter in trainer.network.named_parameters()}
    owned = [parameter for group in trainer.optimizers.param_groups for parameter in group["params"]]
    assert sorted(map(names.get, owned)) == sorted(trainer.optimizers.parameters)
    outside = ("head.output.", "head.class_output.", "backbone.stem.", "backbone.body.")
    hidden = {name for p, name in names.items() if p.ndim == 4 and not name.startswith(outside)}
    assert set(map(names.get, trainer.optimizers.param_groups[-1]["params"])) == hidden
