"""The loop, through the command line and in this process."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from conftest import build
from files import CAT, TINY, write, write_voc
from servers import wait_for
from test_model import network

from yoloformer.data.loader import TrainingChunks
from yoloformer.model.weights import read_weights
from yoloformer.recipes import load_config
from yoloformer.storage import Location
from yoloformer.training.checkpoints import Checkpoints
from yoloformer.training.muon import orthogonalized
from yoloformer.training.optimizers import rate_factor
from yoloformer.training.run import Heartbeat, Plan, Result, Run
from yoloformer.training.start import first_checkpoint
from yoloformer.training.team import Team
from yoloformer.training.trainer import Trainer

NOISY = ("--model.attention", "mb", "--regularizer.shake-shake", "--regularizer.dropblock", "--norm-batch", 3)
RESUMABLE = (*TINY, *NOISY, "--epochs", 6, "--threads", 1, "--checkpoint-minutes", 0.005)


def run_at(path):
    return Run(Location.of(path))


def losses(path):
    return [row["loss"] for row in run_at(path).metrics() if "loss" in row]


def assert_same_tensors(one, other, **tolerance):
    states = [Checkpoints(Location.of(path)).latest().state for path in (one, other)]
    torch.testing.assert_close(*states, **(tolerance or {"rtol": 0, "atol": 0}))


def launch(*arguments, **options):
    command = [sys.executable, "-m", "yoloformer", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def saved_step(path):
    return max(Checkpoints(Location.of(path)).steps(), default=-1)


def trainer_and_chunks(dataset, device="cpu", precision="float32", **overrides):
    config = load_config("scratch", {"image_size": 64, "batch_size": 4, **overrides})
    first, _ = first_checkpoint(config, dataset)
    trainer = Trainer(first.blueprint, config, Team(torch.device(device), 1), precision)
    trainer.load_state(first.state)
    return trainer, TrainingChunks.of(config, dataset, 100, trainer.network.backbone.block_count)


@pytest.mark.parametrize(
    "flags",
    [
        ("--model.attention", "none", "--augment.policy", "simple", "--optimizer.name", "adamw"),
        ("--model.attention", "sh", "--regularizer.dropblock"),
        ("--model.attention", "mh", "--augment.policy", "augmix"),
        ("--model.attention", "mb", "--regularizer.shake-shake", "--augment.policy", "none"),
        ("--model.attention", "mhmb", "--regularizer.shake-shake", "--loaders", 1),
        ("--recipe", "paper", "--model.size", "nano", "--epochs", 16, "--validation.every", 16),
    ],
    ids=lambda flags: flags[1],
)
def test_every_variant_learns(shapes, tmp_path, cli, flags):
    assert cli("train", shapes.location, "--out", tmp_path, *TINY, "--epochs", 8, *flags).code == 0
    curve = losses(tmp_path)
    assert np.mean(curve[-8:]) < 0.93 * np.mean(curve[:8])


@pytest.mark.parametrize(("flags", "frozen_stages"), [((), 5), (("--optimizer.frozen-stride", 8), 3)])
def test_finetune_starts_from_the_backbones_file_and_predicts_without_it(shapes, tmp_path, cli, flags, frozen_stages):
    backbone, file = timm.create_model("mobilenetv3_large_100").state_dict(), tmp_path / "imagenet.safetensors"
    safetensors.torch.save_file(backbone, file)
    flags = ("--recipe", "finetune", "--model.backbone-weights", file, *flags)
    assert cli("train", shapes.location, "--out", tmp_path / "run", *TINY, *flags, "--epochs", 1).code == 0
    file.unlink()
    _, tensors = read_weights(Location.of(tmp_path / "run"))
    for name in backbone.keys() & {name.removeprefix("backbone.body.") for name in tensors}:
        if name.endswith(("bias", "running_mean")) and "bn" in name:
            is_early = name.startswith(("bn1", *(f"blocks.{stage}." for stage in range(frozen_stages))))
            frozen = is_early or name.endswith("running_mean")
            assert torch.equal(tensors[f"backbone.body.{name}"], backbone[name]) == frozen, name
    assert cli("eval", shapes.location, "--model", tmp_path / "run", "--json").json["images"] == 5


@pytest.mark.parametrize(
    ("images", "given", "rate"), [(999, None, 0.3), (1000, None, 0), (999, 0, 0), (1000, 0.5, 0.5)]
)
def test_a_backbones_channels_are_dropped_when_images_are_few(shapes, images, given, rate):
    config = load_config("finetune", {"image_size": 64, "regularizer.feature_dropout": given}).suited_to(images)
    chunk, seen = TrainingChunks.of(config, shapes, 1, 3)[0], []
    model = network(backbone="resnet50")
    for projection in model.backbone.projections:
        projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        model(chunk.images), model(chunk.images, chunk.noise)
    for whole, dropped, share in zip(seen[:3], seen[3:], (0, rate, rate), strict=True):
        factors = (dropped / whole)[whole > 0]
        assert (factors == 0).float().mean() == pytest.approx(share, abs=0.03)
        assert factors.mean() == pytest.approx(1, abs=0.06)


def test_the_papers_schedule():
    rates = np.array([rate_factor(step, 2250, load_config("paper").optimizer.warmup) for step in range(2250)])
    np.testing.assert_allclose(rates[[0, 100, 200, 1225, 2249]], [0, 0.5, 1, 0.5, 0], atol=0.005)


@pytest.mark.parametrize("shape", [(2, 16, 72), (2, 64, 8)])
def test_muon_evens_out_singular_values(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalized(torch.randn(shape) * torch.linspace(0.2, 5, shape[2])))
    assert values.min() > 0.6 and values.max() < 1.25


def test_l2_touches_kernels_only(shapes):
    moved = []
    for l2 in (0, 0.5):
        trainer, chunks = trainer_and_chunks(shapes, **{"optimizer.name": "sgd", "regularizer.l2": l2})
        trainer.step([chunks[0]], 50, 100)
        moved.append(dict(trainer.network.named_parameters()))
    for name, value in moved[0].items():
        assert torch.equal(value, moved[1][name]) == (value.ndim < 4 or "mlp_out" in name), name


def test_a_step_that_is_not_finite_changes_nothing(shapes):
    trainer, chunks = trainer_and_chunks(shapes)
    trainer.step([chunks[0]], 0, 100)
    before = {group: {name: t.clone() for name, t in state.items()} for group, state in trainer.state().items()}
    hook = trainer.network.backbone.stem.register_forward_hook(lambda *arguments: arguments[2] * torch.inf)
    assert not trainer.step([chunks[1]], 1, 100).finite
    hook.remove()
    for group, state in trainer.state().items():
        assert all(torch.equal(t, before[group][name]) for name, t in state.items() if t.is_floating_point())
    assert trainer.step([chunks[2]], 2, 100).finite


def test_a_diverged_run_stops_with_its_cause(shapes, tmp_path, cli):
    flags = ("--optimizer.name", "sgd", "--optimizer.lr", 1e30, "--epochs", 50)
    for _ in range(2):
        outcome = cli("train", shapes.location, "--out", tmp_path, *TINY, *flags)
        assert outcome.code == 3 and "diverged" in outcome.out and "--optimizer.lr" in outcome.out
    assert run_at(tmp_path).read(Result).step < 30


def test_running_out_of_memory_names_the_setting_and_frees_the_folder(shapes, tmp_path, cli, monkeypatch):
    command = ("train", shapes.location, "--out", tmp_path, *TINY, "--epochs", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_losses", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        assert cli(*command).refused("Out of memory", "--norm-batch 3")
    assert cli(*command, "--norm-batch", 3).code == 0


def test_one_image_of_one_class_trains_straight_from_its_folder(tmp_path, cli):
    write_voc(tmp_path / "s", "a", [CAT])
    outcome = cli("train", tmp_path / "s", "--out", tmp_path / "run", *TINY, "--epochs", 2)
    assert outcome.code == 0 and "from the last step" in outcome.out


def test_a_broken_mlflow_does_not_stop_training(shapes, tmp_path):
    write(tmp_path / "broken/mlflow.py", "raise ImportError('a damaged install')")
    flags, env = (*TINY, "--epochs", 1, "--mlflow", "true"), os.environ | {"PYTHONPATH": str(tmp_path / "broken")}
    output, _ = launch("train", shapes.location, "--out", tmp_path / "run", *flags, env=env).communicate()
    assert "a damaged install" in output and run_at(tmp_path / "run").read(Result).status == "finished"


def test_init_keeps_what_the_classes_share(shapes, tmp_path, cli):
    assert cli("train", shapes.location, "--out", tmp_path / "run", *TINY, "--epochs", 1).code == 0
    write_voc(tmp_path / "s", "a", [CAT, ("Triangle", CAT[1])])
    config = load_config("scratch", {"init": str(tmp_path / "run")})
    first, (note,) = first_checkpoint(config, build(tmp_path / "s", tmp_path / "d"))
    old, new = read_weights(Location.of(tmp_path / "run"))[1], first.state["network"]
    assert "1 of the 2 classes" in note and torch.equal(*(t["neck.pooling.after.0.conv.weight"] for t in (old, new)))
    assert torch.equal(old["head.output.1.weight"], new["head.output.1.weight"])
    old, new = (tensors["head.class_output.1.weight"].unflatten(0, (3, -1)) for tensors in (old, new))
    assert torch.equal(new[:, 1], old[:, 2])


def test_minutes_become_a_step_count_that_is_kept(shapes, tmp_path):
    process = launch("train", shapes.location, "--out", tmp_path, *TINY, "--minutes", 0.3)
    output, _ = process.communicate()
    assert process.returncode == 0, output
    assert run_at(tmp_path).read(Plan).total_steps == run_at(tmp_path).read(Result).step >= 1


class TestResume:
    @pytest.fixture(scope="class")
    @classmethod
    def unbroken(cls, shapes, tmp_path_factory):
        out = tmp_path_factory.mktemp("unbroken")
        assert launch("train", shapes.location, "--out", out, *RESUMABLE).wait() == 0
        return out

    @pytest.fixture
    def command(self, shapes, tmp_path):
        return ("train", shapes.location, "--out", tmp_path, *RESUMABLE)

    @staticmethod
    def assert_same_run(one, other):
        assert_same_tensors(one, other)
        assert (one / "model.safetensors").read_bytes() == (other / "model.safetensors").read_bytes()
        assert losses(one) == losses(other)

    @pytest.mark.parametrize("kills", [1, pytest.param(10, marks=pytest.mark.slow)])
    def test_after_kill_9_the_run_ends_bit_for_bit_the_same(self, unbroken, command, tmp_path, cli, kills):
        rng = random.Random(0)
        for target in sorted(rng.sample(range(1, 24), kills)):
            process = launch(*command)
            wait_for(lambda target=target: len(losses(tmp_path)) >= target, process)
            time.sleep(rng.uniform(0, 0.2))
            process.kill()
            assert process.wait() == -signal.SIGKILL
            # No more is lost than the step in hand and one checkpoint interval.
            rows, saved = run_at(tmp_path).metrics(), Checkpoints(Location.of(tmp_path)).latest().progress.step
            unsaved = [row["time"] for row in rows if row["step"] > saved]
            assert len(unsaved) < 3 or unsaved[-2] - unsaved[0] < 0.005 * 60
        assert "Resuming" in cli(*command).out
        self.assert_same_run(tmp_path, unbroken)

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
    def test_a_signal_saves_the_step_in_hand(self, unbroken, command, tmp_path, cli, number):
        process = launch(*command, "--checkpoint-minutes", 60)
        wait_for(lambda: len(losses(tmp_path)) >= 2, process)
        process.send_signal(number)
        assert process.wait() == 130
        step = run_at(tmp_path).read(Result).step
        assert f"from step {step}." in cli(*command).out and 0 < step < 30
        self.assert_same_run(tmp_path, unbroken)

    def test_a_full_disk_and_then_a_torn_checkpoint(self, unbroken, command, tmp_path, cli, monkeypatch):
        real_fsync = os.fsync

        def fsync(descriptor):
            if saved_step(tmp_path) >= 12:
                raise OSError(errno.ENOSPC, "No space left on device")
            real_fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            assert cli(*command).refused("No space left")
        step = Checkpoints(Location.of(tmp_path)).latest().progress.step
        os.truncate(tmp_path / f"checkpoints/step-{step:08d}/state.safetensors", 1000)
        earlier = Checkpoints(Location.of(tmp_path)).latest().progress.step
        assert f"from step {earlier}." in cli(*command).out and earlier < step
        self.assert_same_run(tmp_path, unbroken)

    def test_the_newer_of_two_launches_takes_over(self, unbroken, command, tmp_path, cli):
        older = launch(*command)
        wait_for(lambda: run_at(tmp_path).read(Heartbeat), older)
        assert cli(*command).code == 0
        assert older.wait() == 130 and "taken over" in older.stdout.read()
        self.assert_same_run(tmp_path, unbroken)

    def test_a_finished_run_is_left_alone_and_keeps_its_best_and_last_checkpoints(self, unbroken, shapes, cli):
        command, result = ("train", shapes.location, "--out", unbroken), (unbroken / "result.json").read_text()
        assert "already finished" in cli(*command, *RESUMABLE, "--threads", 2).out
        assert (unbroken / "result.json").read_text() == result
        steps = Checkpoints(Location.of(unbroken)).steps()
        assert len(steps) <= 4 and {30, json.loads(result)["best_step"]} <= set(steps)

    def test_other_settings_or_data_are_refused_with_the_difference(self, unbroken, shapes, tmp_path, cli):
        assert cli("train", shapes.location, "--out", unbroken, *RESUMABLE, "--seed", 5).refused(
            "--seed was 0", "now 5"
        )
        write_voc(tmp_path / "s", "a")
        other = build(tmp_path / "s", tmp_path / "d")
        assert cli("train", other.location, "--out", unbroken, *RESUMABLE).refused("its data", other.location)


@pytest.mark.parametrize(
    ("device", "precision", "compiled"),
    [
        ("cpu", "bfloat16", False),
        pytest.param("cpu", "float32", True, marks=pytest.mark.skipif(sys.platform != "linux", reason="Linux only")),
        *(
            pytest.param("cuda", *case, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
            for case in [("float32", False), ("float16", False), ("bfloat16", True)]
        ),
    ],
)
def test_each_fast_path_gives_the_plain_paths_loss_and_gradient(shapes, device, precision, compiled):
    results = []
    for options, compiling in (
        ({"precision": "float64"}, False),
        ({"device": device, "precision": precision}, compiled),
    ):
        trainer, chunks = trainer_and_chunks(shapes, **options, image_size=128, **{"loss.assigner": "best_anchor"})
        if compiling:
            trainer.compile()
        result = trainer.step([chunks[0]], 0, 100)
        results.append([*result.losses, result.gradient_norm])
    assert results[1] == pytest.approx(results[0], rel=0.01 if (device, precision) == ("cpu", "float32") else 0.1)
