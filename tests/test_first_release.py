"""What the code of 0.1.0, taken from git, stored; and what its manual showed."""

import hashlib
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from darknet_files import write_yolov4
from files import contents, write
from history import ROOT, check_out
from mlflow import MlflowClient
from test_inference import assert_same_detections, lines
from test_training import losses, run_at

import yoloformer
from tune.definition import Design
from tune.record import Sweep
from tune.search import suggested_trial
from yoloformer.__main__ import COMMANDS, Parser
from yoloformer.inference.video import writing_video
from yoloformer.model import sizes
from yoloformer.support.storage import Location
from yoloformer.training.run import Result

RELEASE = "1a046ca"
SMALL = ("--recipe", "scratch", "--image-size", 64, "--device", "cpu")
FINISHED = (*SMALL, "--batch-size", 6, "--epochs", 12, "--model.attention", "mhmb", "--mlflow", "false")
# A batch whose defaults have changed since, and an --init whose attention and anchors would now be taken over.
UNFINISHED = (*SMALL, "--batch-size", 32, "--epochs", 8, "--precision", "float64", "--init", "finished")
SWEEP = "recipe: scratch\nseeds: 1\nsettings: {image_size: 64, batch_size: 32, epochs: 1, init: INIT}\n"
COMMANDS_THEN = [
    ("prepare", "labels", "--out", "dataset", "--image-size", 96),
    ("train", "dataset", "--out", "finished", *FINISHED),
    ("eval", "dataset", "--model", "finished", "--out", "eval"),
    ("export", "finished", "--format", "onnx", "--nms", "--out", "model.onnx"),
    ("predict", "finished", "dataset", "--out", "predictions", "--confidence", 0.03),
    ("train", "dataset", "--out", "whole", *UNFINISHED, "--mlflow", "false"),
    ("sweep", "ablation.yaml", "dataset", "--out", "ablation", "--mlflow", "false", "--device", "cpu"),
    ("train", "dataset", "--out", "unfinished", *UNFINISHED),
]
THEN = """
import json, signal, sys
from pathlib import Path
import yoloformer
from pipelines.train import train
from tune.definition import Design
from tune.record import Arm, plan_sweep
from yoloformer.__main__ import main
from yoloformer.config import Placement
from yoloformer.data.dataset import Dataset
from yoloformer.storage import Location
from yoloformer.training.run import Run
from yoloformer.training.trainer import Trainer

assert Path(yoloformer.__file__).is_relative_to(sys.argv[1])
*commands, stopped = json.loads(sys.argv[2])
for command in commands:
    assert main(command) == 0

# A search of one known trial, without starting Ray again.
design, dataset, folder = Design.read("search.yaml", None, {}), Dataset.open("dataset"), Location.of("search")
search, _ = plan_sweep(design, dataset, None, folder)
search.arms["trial 1"] = Arm.of(design.config({"loss.box": 2.5}))
Run(folder).write(search)
for trial in search.trials().values():
    train(dataset, trial.run_in(folder).location, trial.config, Placement(mlflow=False, device="cpu"))

step = Trainer.step
def stopping(trainer, chunks, number, *rest):
    if number == 2:
        signal.raise_signal(signal.SIGTERM)
    return step(trainer, chunks, number, *rest)
Trainer.step = stopping
assert main(stopped) == 130
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    try:
        return check_out(RELEASE, tmp_path_factory.mktemp("release"))
    except (subprocess.CalledProcessError, FileNotFoundError):
        pytest.skip(f"needs git, and commit {RELEASE} in this clone's history")


@pytest.fixture(scope="module")
def folder(release, shape_labels, tmp_path_factory):
    out = tmp_path_factory.mktemp("stored")
    shutil.copytree(shape_labels, out / "labels")
    sweep = SWEEP.replace("INIT", str(out / "finished"))
    write(out / "ablation.yaml", sweep + "arms: {plain: }")
    write(out / "search.yaml", sweep + "trials: 1\nsearch: {loss.box: {range: [1, 3]}}")
    commands = json.dumps([list(map(str, command)) for command in COMMANDS_THEN])
    environment = os.environ | {"PYTHONPATH": str(release)}
    subprocess.run([sys.executable, "-c", THEN, release, commands], cwd=out, env=environment, check=True)
    return out


@pytest.fixture
def stored(folder, monkeypatch):
    """The current folder, as it was for the commands that filled it."""
    monkeypatch.chdir(folder)
    return folder


def digests(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in folder.rglob("*") if file.is_file()}


def assert_same_lines(one, other, pixels):
    assert sum(len(line["detections"]) for line in one) > 0
    for ours, theirs in zip(one, other, strict=True):
        assert_same_detections(ours["detections"], theirs["detections"], pixels)


def test_a_dataset_opens_and_holds_what_we_would_read(stored, cli, tmp_path):
    assert "already prepared" in cli(*COMMANDS_THEN[0]).out
    again = yoloformer.prepare("labels", out=tmp_path, image_size=96)
    opened = yoloformer.inspect("dataset", out=tmp_path / "page")
    assert all(contents(opened, split) == contents(again, split) != {} for split in ("train", "val", "test"))


@pytest.mark.parametrize("model", ["finished", "model.onnx"])
def test_weights_and_an_export_find_what_they_found_whatever_the_sizes_become(stored, tmp_path, monkeypatch, model):
    monkeypatch.setitem(sizes.PRESETS.sizes, "nano", sizes.PRESETS.sizes["small"])
    monkeypatch.setitem(sizes.PRESETS.centre_scales, "wide", (1, 1, 1))
    yoloformer.predict(model, "dataset", out=tmp_path, confidence=0.03)
    assert_same_lines(lines(tmp_path), lines(stored / "predictions"), pixels=0.05)


def test_a_finished_run_is_left_alone_scores_the_same_and_starts_another(stored, cli, tmp_path):
    before = digests(stored / "finished")
    assert "already finished" in cli(*COMMANDS_THEN[1]).out
    scores = json.loads((stored / "eval/scores.json").read_text())
    again = yoloformer.evaluate("dataset", model="finished", out="eval").as_json()
    assert again.keys() == scores.keys() and again["voc"] == pytest.approx(scores["voc"], abs=1e-6)
    assert again["map_lost"] == pytest.approx(scores["map_lost"], abs=1e-6) and scores["voc"] > 0
    run = yoloformer.train("dataset", out=tmp_path, init="finished", epochs=1, image_size=64, mlflow=False)
    assert run.config.model.attention == "mhmb" and digests(stored / "finished") == before


def test_a_run_resumes_with_its_own_settings_and_goes_on_as_it_would_have(stored, cli):
    run = run_at(stored / "unfinished")
    outcome = cli(*COMMANDS_THEN[-1])
    assert outcome.code == 0 and "from step 4." in outcome.out and "lacks" not in outcome.out
    config = run.config()
    assert (config.norm_batch, config.optimizer.lr, config.optimizer.warmup) == (32, 0.004, 0.05)
    assert config.model.attention == "sh" and config.regularizer.l2_linear is False
    assert losses(stored / "unfinished") == pytest.approx(losses(stored / "whole"), rel=1e-4)
    tracked = MlflowClient(f"sqlite:///{stored}/mlflow.db").get_run(run.read(Result).mlflow_run_id)
    assert tracked.info.status == "FINISHED"


@pytest.mark.parametrize("name", ["ablation", "search"])
def test_a_sweep_retrains_nothing(stored, cli, name):
    for _ in range(2):
        outcome = cli("sweep", f"{name}.yaml", "dataset", "--out", name, "--mlflow", "false", "--workers", 2)
        assert outcome.code == 0 and "Every trial has already ended" in outcome.out
    (trial,) = (stored / name / "trials").iterdir()
    dataset = yoloformer.inspect("dataset")
    sweep = Sweep.read(Location.of(name))
    design = sweep.with_inheritance(Design.read(f"{name}.yaml", None, {}))
    again = suggested_trial(design, sweep, dataset, {"loss.box": 2.5} if sweep.is_search else {})
    assert again.name == trial.name
    run_at(trial).require_same(again.config, dataset)


def test_a_sweep_takes_another_seed_with_the_settings_of_its_first(stored, tmp_path):
    out = shutil.copytree(stored / "ablation", tmp_path / "ablation")
    (first,) = (out / "trials").iterdir()
    before = digests(first)
    result = yoloformer.sweep("ablation.yaml", "dataset", out=out, seeds=2, mlflow=False, device="cpu")
    assert result.trials == {"plain, seed 0": "finished", "plain, seed 1": "finished"} and digests(first) == before
    second = run_at(result.report.arms["plain"].runs[1]).config()
    assert (second.model.attention, second.norm_batch, second.optimizer.lr) == ("sh", 32, 0.004)


def manual(release):
    return "\n".join(page.read_text() for page in (release / "README.md", *sorted(release.glob("docs/*.md"))))


def commands_in(text):
    found = re.findall(rf"^(?:.* -m )?yoloformer ((?:{'|'.join(COMMANDS)}) [^`\n]*)$", text, re.M)
    return [shlex.split(line, comments=True) for line in found]


def test_every_flag_in_its_manual_still_exists(release):
    flags = set()
    for module, _ in COMMANDS.values():
        parser = Parser()
        importlib.import_module(module).add_arguments(parser)
        flags |= set(re.findall(r"--[a-z][\w.-]*\w", parser.format_help()))
    shown = set(re.findall(r"`(--[a-z][\w.-]*\w)", manual(release)))
    shown |= {word for command in commands_in(manual(release)) for word in command if word.startswith("--")}
    of_other_programs = {"--all", "--rehearse", "--working-dir"}
    assert len(shown) > 70 and shown - flags <= of_other_programs


def test_the_calls_in_its_manual_still_work(release, stored, tmp_path, monkeypatch):
    shutil.copytree(stored / "finished", tmp_path / "runs/first")
    shutil.copy(next(stored.glob("labels/test/JPEGImages/*")), tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (release / "docs/deployment.md").read_text(), re.S)[1], names)
    detector = names["Detector"].load("runs/first", device="auto", image_size=None)
    (found,) = detector(["photo.jpg"], confidence=0.03)
    assert (tmp_path / "drawn.jpg").exists() and len(found.boxes) == len(found.scores) == len(found.labels) > 0
    assert next(detector.stream(["photo.jpg"], 0.03)).as_json() == found.as_json()
    assert detector.attention_maps("photo.jpg")[0].shape == found.draw().size[::-1] and found.classes


@pytest.mark.slow
def test_the_commands_in_its_manual_still_work(release, shape_labels, tmp_path):
    """In order, at a small size, in a copy of our packages. Its jobs are tests/test_cluster.py's."""
    for package in ("yoloformer", "pipelines", "tune"):
        shutil.copytree(ROOT / package, tmp_path / package)
    shutil.copytree(release / "docs", tmp_path / "docs")
    shutil.copy(release / "docs/examples/squeeze.py", tmp_path / "yoloformer/model/variants")
    shutil.copytree(shape_labels, tmp_path / "my-labels")
    shutil.copytree(shape_labels / "test/JPEGImages", tmp_path / "photos")
    shutil.copy(next(tmp_path.glob("photos/*")), write(tmp_path / "more/a/b.png", ""))
    write_yolov4(tmp_path, 80, 64)
    with writing_video(Location.of(tmp_path / "clip.mp4"), 5, 64, 64) as add_frame:
        add_frame(np.zeros((64, 64, 3), np.uint8))

    def python(*arguments):
        process = subprocess.run([sys.executable, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, f"{arguments}\n{process.stdout}{process.stderr}"

    small = ("--image-size", 64, "--batch-size", 6)
    changes = {
        "runs/first": ("--recipe", "scratch", *small, "--epochs", 40),
        "runs/v4": (*small, "--epochs", 1),
        "sweeps/attention": (*small, "--epochs", 1, "--seeds", 1),
        "sweeps/squeeze": (*small, "--epochs", 1, "--seeds", 1),
    }
    commands = [command for command in commands_in(manual(release)) if "s3://" not in str(command)]
    commands.sort(key=lambda command: command[0] == "report")  # once there is something to report on
    for command in commands:
        out = command[command.index("--out") + 1] if "--out" in command else None
        python("-m", "yoloformer", *command, *changes.get(out, ()))
    python("docs/examples/onnx_detect.py", "model.onnx", next(tmp_path.glob("photos/*")))
    assert len(commands) >= 15
