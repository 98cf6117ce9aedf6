import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from box_by_box import box_by_box
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from yoloformer.config import ModelConfig
from yoloformer.model import mish
from yoloformer.model.attention import TransformerBlock, attention_maker
from yoloformer.model.heads.yolo.anchors import darknet_anchors, kmeans_anchors, shape_iou
from yoloformer.model.network import YoloFormer
from yoloformer.model.regularizers import draw_drop_mask, draw_shake
from yoloformer.model.sizes import PRESETS
from yoloformer.model.spec import ModelSpec
from yoloformer.model.weights import load_network, save_weights
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location


def network(classes=3, **model):
    names = [f"class {number}" for number in range(classes)]
    anchors = darknet_anchors(128).tolist()
    config = ModelConfig(**model)
    architecture = PRESETS.architecture(config)
    return YoloFormer(
        ModelSpec(model=config, architecture=architecture, classes=names, anchors=anchors, image_size=128)
    )


def attention(name, shake_shake=False):
    return attention_maker(PRESETS.attention(ModelConfig(attention=name)), shake_shake)


def paper_size(attention, classes=80):
    with torch.device("meta"):
        return network(classes, size="paper", attention=attention).eval()


def gflops(model, size):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, size, size, 3, dtype=torch.uint8, device="meta"))
    return counter.get_total_flops() / 1e9


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def norms(model):
    return sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def test_yolov4_has_darknets_parameters_and_flops():
    assert parameters(paper_size("none", 80)) == 64_363_101
    assert parameters(paper_size("none", 20)) == 64_040_001
    assert round(gflops(paper_size("none"), 416), 1) == 60.1
    assert round(gflops(paper_size("none"), 512), 1) == 91.0


def test_single_head_attention_costs_what_the_method_says():
    assert round(parameters(paper_size("sh", 20)) / 1e6) == 74
    assert round(gflops(paper_size("sh"), 512) / gflops(paper_size("none"), 512), 2) == 1.26


@pytest.mark.parametrize(("variant", "separate"), [("sh", 245), ("mh", 245), ("mb", 383), ("mhmb", 383)])
def test_fusing_leaves_under_200_norms(variant, separate):
    model = paper_size(variant)
    with torch.device("meta"):
        assert norms(box_by_box(model)) == separate
    assert norms(model) < 200


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("variant", "shaken"), [*((name, False) for name in PRESETS.gates), ("mb", True), ("mhmb", True)]
)
def test_fused_gates_equal_separate_ones(variant, shaken, training):
    torch.manual_seed(0)
    fused = TransformerBlock(16, attention(variant, shaken)).double()
    for parameter in fused.parameters():
        nn.init.normal_(parameter, std=0.3)
    separate = box_by_box(fused)
    weights = draw_shake(np.random.default_rng(0), 3, 1)[:, 0] if shaken and training else None
    x, pull = torch.randn(2, 3, 16, 6, 5, dtype=torch.float64)
    results = []
    for block in (fused, separate):
        start = x.clone().requires_grad_()
        output = block.train(training)(start, weights)
        (output * pull).sum().backward()
        results.append((output, start.grad, block.entry.weight.grad))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
    pairs = list(separate.attention.gates.counterparts(fused.attention.gates))
    assert sum(mine.numel() for mine, _, _ in pairs if mine.requires_grad) == parameters(fused.attention.gates)
    for mine, theirs, part in pairs:
        mine, theirs = (mine.grad, theirs.grad) if mine.requires_grad else (mine, theirs)
        torch.testing.assert_close(mine, theirs[part], rtol=1e-9, atol=1e-9)


def test_a_deep_stage_starts_by_keeping_its_input():
    torch.manual_seed(0)
    x = torch.randn(4, 64, 8, 8)
    output = nn.Sequential(*(TransformerBlock(64, attention("sh")) for _ in range(8)))(x)
    before, after = (tensor.detach().transpose(0, 1).flatten(1) for tensor in (x, output))
    assert torch.corrcoef(torch.cat([before, after])).diagonal(64).min() > 0.999


def test_dropblock_drops_whole_blocks_at_the_scheduled_rate():
    mask = draw_drop_mask(np.random.default_rng(0), 200, 20, keep=0.9)
    assert (mask > 0).float().mean() == pytest.approx(0.9, abs=0.01)
    torch.testing.assert_close(mask.mean((1, 2, 3)), torch.ones(200))
    dropped = nn.functional.pad((mask == 0).float(), (2, 2, 2, 2), value=1)
    opened = nn.functional.max_pool2d(-nn.functional.max_pool2d(-dropped, 3, 1), 3, 1)
    assert torch.equal(opened.bool(), mask == 0)
    assert draw_drop_mask(np.random.default_rng(0), 2, 20, keep=1).eq(1).all()


def test_one_exponential_mish_is_mish():
    x = torch.cat([torch.linspace(-30, 30, 1001), torch.tensor([-1e30, 1e4])]).requires_grad_()
    expected = nn.functional.mish(x)
    expected.sum().backward()
    torch.testing.assert_close(mish.value(x), expected)
    torch.testing.assert_close(mish.SigmoidMish()(x.detach()), expected)
    torch.testing.assert_close(mish.gradient(torch.ones_like(x), x), x.grad)


def test_kmeans_fits_better_than_darknet_and_survives_one_box():
    sizes = np.random.default_rng(0).lognormal([4, 2.5], 0.4, (500, 2))
    fit = [shape_iou(sizes, anchors).max(1).mean() for anchors in (kmeans_anchors(sizes, 512), darknet_anchors(512))]
    assert fit[0] > fit[1] + 0.1
    assert len(np.unique(kmeans_anchors(np.array([[30.0, 40.0]]), 512), axis=0)) == 9


@pytest.mark.parametrize("backbone", [None, "resnet18"])
def test_a_weights_file_rebuilds_the_network_without_a_download(tmp_path, backbone):
    model = network(attention="mhmb", backbone=backbone).eval()
    file = Location.of(tmp_path / "m.safetensors")
    save_weights(file, model.spec, model.state_dict())
    images = torch.randint(0, 256, (2, 64, 96, 3), dtype=torch.uint8)
    torch.testing.assert_close(load_network(file)(images), model(images), rtol=0, atol=0)
    save_weights(file, model.spec, network(attention="none").state_dict())
    with pytest.raises(UserError, match="is damaged"):
        load_network(file)


def test_backbone_weights_come_from_a_file(tmp_path):
    classifier = timm.create_model("resnet18")
    safetensors.torch.save_file(classifier.state_dict(), tmp_path / "resnet.safetensors")
    backbone = network(backbone="resnet18").backbone
    backbone.load_pretrained(Location.of(tmp_path / "resnet.safetensors"))
    assert torch.equal(backbone.body.layer3[0].conv1.weight, classifier.layer3[0].conv1.weight)
    with pytest.raises(UserError, match="does not hold mobilenetv3_large_100"):
        network(backbone="mobilenetv3_large_100").backbone.load_pretrained(Location.of(tmp_path / "resnet.safetensors"))


def test_a_backbone_is_a_name_that_timm_knows():
    with pytest.raises(UserError, match="resnet18"):
        network(backbone="resnet81")
    with pytest.raises(UserError, match="timm has no model"):
        network(backbone="local-dir:somewhere")
