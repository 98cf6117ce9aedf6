"""What unset settings become, and that a run keeps them."""

import pytest
import yaml
from files import write
from trainers import sized

from yoloformer.config import Placement
from yoloformer.recipes import NAMED, load_config
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location
from yoloformer.training.defaults import resolve
from yoloformer.training.run import Run

MAY_BE_OFF = {"minutes", "init", "model.backbone", "model.backbone_weights", "loss.ignore_iou", "optimizer.clip_norm"}


@pytest.mark.parametrize(
    ("recipe", "given", "images", "workers", "batch_size", "norm_batch"),
    [
        ("scratch", {}, 100_000, 1, 16, 16),
        ("finetune", {}, 100_000, 8, 128, 16),
        ("scratch", {}, 140_000, 64, 1024, 16),
        ("scratch", {}, 263, 8, 32, 16),
        ("scratch", {}, 10, 17, 48, 16),
        ("scratch", {"norm_batch": 4}, 100_000, 2, 32, 4),
        ("scratch", {"norm_batch": 32}, 100_000, 8, 256, 32),
        ("scratch", {"batch_size": 100}, 100_000, 8, 100, 20),
        ("scratch", {"batch_size": 6}, 100_000, 2, 6, 6),
        ("scratch", {"batch_size": 262}, 100_000, 1, 262, 131),
        ("paper", {}, 100_000, 64, 256, 256),
        ("paper", {"batch_size": 48}, 100_000, 2, 48, 48),
    ],
)
def test_the_batch_follows_the_workers_and_the_data(shapes, recipe, given, images, workers, batch_size, norm_batch):
    config = resolve(load_config(recipe, given), sized(shapes, images), workers)
    assert (config.batch_size, config.norm_batch) == (batch_size, norm_batch)


def test_rates_and_warm_up_follow_the_batch_as_far_as_measured_unless_given(shapes):
    def optimizer(batch_size, **given):
        settings = resolve(load_config("scratch", {"batch_size": batch_size, **given}), shapes).optimizer
        return settings.lr, settings.muon_lr, settings.warmup

    assert optimizer(8) == optimizer(16) == (0.004, 0.015, 0.05)
    assert all(small < large < largest for small, large, largest in zip(*map(optimizer, (16, 64, 256)), strict=True))
    assert optimizer(1024) == optimizer(256)
    assert optimizer(256, **{"optimizer.lr": 0.001, "optimizer.warmup": 0})[::2] == (0.001, 0)


@pytest.mark.parametrize("recipe", NAMED)
def test_a_runs_config_leaves_nothing_unset_and_gives_the_same_run_anywhere(shapes, tmp_path, recipe):
    run = Run(Location.of(tmp_path))
    job = run.claim(load_config(recipe), sized(shapes, 5000), Placement(workers=4))
    assert {name for name, value in run.config().flattened().items() if value is None} <= MAY_BE_OFF
    assert resolve(run.config(), shapes, workers=1) == job.config


def test_what_was_unset_keeps_its_first_value_and_what_was_given_must_be_given_again(shapes, tmp_path):
    run = Run(Location.of(tmp_path))
    dataset = sized(shapes, 5000)
    config = load_config("scratch", {"optimizer.lr": 0.01})
    for workers in ("2:4", 1, 8):
        run.require_same(config, dataset, Placement(workers=workers).workers[1])
        assert run.claim(config, dataset, Placement(workers=workers)).config.batch_size == 64
    with pytest.raises(UserError, match=r"--optimizer\.lr was 0\.01 and is now 0\.00"):
        run.require_same(load_config("scratch"), dataset)
    with pytest.raises(UserError, match=r"another run: --batch-size was 64 and is now 8\. "):
        run.require_same(load_config("scratch", {"optimizer.lr": 0.01, "batch_size": 8}))


def test_a_saved_config_is_a_recipe_for_a_smaller_batch_too(shapes, tmp_path):
    file = write(tmp_path / "config.yaml", yaml.safe_dump(resolve(load_config("scratch"), shapes).model_dump()))
    assert [resolve(load_config(str(file), {"batch_size": n}), shapes).norm_batch for n in ("6", "32")] == [6, 16]
