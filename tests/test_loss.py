import pytest
import torch
from test_model import network
from torchvision import ops

from yoloformer.config import LossConfig
from yoloformer.model.heads.base import Targets
from yoloformer.model.heads.iou import generalized_iou, iou
from yoloformer.model.heads.yolo import assignment
from yoloformer.model.heads.yolo.predictions import AnchorGrid

SIZE = 128
CONFIGS = [LossConfig(), LossConfig(assigner="best_anchor", ignore_iou=0.7)]


def targets(boxes, images=None, ignored=()):
    boxes, ignored = (torch.as_tensor(value, dtype=torch.float32).view(-1, 4) for value in (boxes, ignored))
    zeros = torch.zeros(len(boxes), dtype=torch.long)
    owners = zeros if images is None else torch.as_tensor(images)
    return Targets(boxes, zeros, owners, ignored, torch.zeros(len(ignored), dtype=torch.long))


def random_boxes(count):
    corner = torch.rand(count, 2) * 90
    return torch.cat([corner, corner + 2 + torch.rand(count, 2) * 36], 1)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return network()


def grid(model):
    return AnchorGrid(model.head.anchors, model.head.strides, SIZE)


def predict(model):
    return model(torch.randint(0, 256, (2, SIZE, SIZE, 3), dtype=torch.uint8))


def test_overlaps_agree_with_torchvision():
    torch.manual_seed(0)
    a = random_boxes(40)
    b = random_boxes(30)
    torch.testing.assert_close(iou(a[:, None], b), ops.box_iou(a, b))
    torch.testing.assert_close(generalized_iou(a[:, None], b), ops.generalized_box_iou(a, b))


def test_best_anchor_is_in_the_cell_of_the_centre(model):
    width, height = model.head.anchors[1, 2].tolist()
    box = [70 - width / 2, 40 - height / 2, 70 + width / 2, 40 + height / 2]
    assigned = assignment.assign_best_anchor(predict(model), targets(box, [1]), grid(model))
    per_image = 3 * (16**2 + 8**2 + 4**2)
    finest = 3 * 16**2
    assert assigned.anchors.tolist() == [[per_image + finest + (2 * 8 + 4) * 3 + 2]]
    assert assigned.positive.all()


@pytest.mark.parametrize("seed", range(5))
def test_dynamic_assignment_gives_several_anchors_to_a_box_and_one_box_to_an_anchor(model, seed):
    torch.manual_seed(seed)
    boxes = random_boxes(12)
    predictions = predict(model)
    ground_truth = targets(torch.cat([boxes, boxes[:1]]), [0] * 6 + [1] * 6 + [0])
    anchors, positive, _ = assignment.assign_dynamic(predictions, ground_truth, grid(model), 8)
    assert len(anchors[positive].unique()) == positive.sum() > 2 * len(boxes)
    assert torch.equal(anchors // predictions.objectness.shape[1], ground_truth.images[:, None].expand_as(anchors))


def test_the_loss_is_the_formula_of_the_method(model):
    config = LossConfig(assigner="best_anchor", box=1, objectness=1, classes=1, focal_alpha=0.25)
    predictions = predict(model)
    ground_truth = targets([[10, 10, 50, 60], [70, 60, 90, 100]], [0, 1])
    anchors = assignment.assign_best_anchor(predictions, ground_truth, grid(model)).anchors[:, 0]
    boxes, objectness, classes = (values.flatten(0, 1) for values in predictions)
    smoothed = torch.tensor([[1.0, 0, 0]] * 2) * 0.99 + 0.01 / 3
    expected = [
        ops.generalized_box_iou_loss(boxes[anchors], ground_truth.boxes, "sum"),
        ops.sigmoid_focal_loss(objectness, torch.zeros_like(objectness).index_fill(0, anchors, 1), 0.25, 2, "sum"),
        torch.nn.functional.binary_cross_entropy_with_logits(classes[anchors], smoothed, reduction="sum"),
    ]
    sums = model.head.loss(predictions, ground_truth, SIZE, config)
    torch.testing.assert_close(sums.losses.sum(0), torch.stack(expected))
    assert sums.positives.tolist() == [1, 1]
    assert sums.losses[1, 0].item() == pytest.approx(
        ops.generalized_box_iou_loss(boxes[anchors[1]], ground_truth.boxes[1]).item()
    )


def test_a_crowd_is_never_background(model):
    predictions = predict(model)
    predictions.objectness.retain_grad()
    crowd = targets([], ignored=[0, 0, 64, 32])
    model.head.loss(predictions, crowd, SIZE, LossConfig()).losses.sum().backward()
    untouched = predictions.objectness.grad == 0
    assert untouched[0, : 3 * 16**2].view(16, 16, 3)[:4, :8].all()
    assert untouched.sum(1).tolist() == [3 * (8 * 4 + 4 * 2 + 2 * 1), 0]


def test_the_ignore_threshold_looks_only_at_the_same_image(model):
    predictions = predict(model)
    box = predictions.boxes[1, 500].detach()
    overlapping = assignment.overlaps_a_box(predictions, targets(box, [1]), 0.7)
    assert overlapping[1, 500] and not overlapping[0].any()


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("case", ["none", "identical", "empty", "thousands"])
def test_awkward_boxes_give_a_finite_float32_loss_that_reaches_every_weight(model, config, case):
    boxes = {"none": [], "identical": [[5, 5, 50, 50]] * 3, "empty": [[9, 9, 9, 9]], "thousands": random_boxes(5000)}
    with torch.autocast("cpu"):
        predictions = predict(model)
    losses = model.head.loss(predictions, targets(boxes[case]), SIZE, config).losses
    losses.sum().backward()
    assert losses.dtype == torch.float32 and losses.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("config", CONFIGS)
def test_the_forward_pass_and_the_loss_never_read_a_value_on_the_host(config):
    """Tensors on the meta device have no values, so anything that would make a GPU wait raises here."""
    model = network().to("meta")
    ground_truth = Targets(*(tensor.to("meta") for tensor in targets(random_boxes(5), ignored=[0, 0, 9, 9])))
    predictions = model(torch.zeros(2, SIZE, SIZE, 3, dtype=torch.uint8, device="meta"))
    model.head.loss(predictions, ground_truth, SIZE, config).losses.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
