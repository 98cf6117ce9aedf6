"""What the code of 0.1.0, taken from git, left unfinished."""

import io
import subprocess
import sys
import tarfile

import pytest
from files import write
from mlflow import MlflowClient
from servers import ROOT
from test_training import losses, run_at

from tune.definition import Design
from tune.record import Sweep
from tune.search import suggested_trial
from yoloformer.storage import Location
from yoloformer.training.run import Result

RELEASE = "1a046ca"
# A batch whose defaults have changed since. The run stops itself in its third step.
FLAGS = ("--recipe", "scratch", "--image-size", 64, "--batch-size", 32, "--epochs", 8, "--precision", "float64")
WRITE = """
import signal, sys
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

assert Path(yoloformer.__file__).is_relative_to(Path.cwd())
data, out, *flags = sys.argv[1:]
assert main(["train", data, "--out", f"{out}/whole", *flags, "--mlflow", "false"]) == 0
for name in ("ablation", "search"):
    design, folder = Design.read(f"{out}/{name}.yaml", None, {}), Location.of(f"{out}/{name}")
    sweep, _ = plan_sweep(design, Dataset.open(data), None, folder)
    if sweep.is_search:
        sweep.arms["trial 1"] = Arm.of(design.config({"loss.box": 2.5}))
    Run(folder).write(sweep)
    for trial in sweep.trials().values():
        train(Dataset.open(data), trial.run_in(folder).location, trial.config, Placement(mlflow=False, device="cpu"))

step = Trainer.step
def stopping(trainer, chunks, number, *rest):
    if number == 2:
        signal.raise_signal(signal.SIGTERM)
    return step(trainer, chunks, number, *rest)
Trainer.step = stopping
assert main(["train", data, "--out", f"{out}/unfinished", *flags]) == 130
"""
SWEEP = "recipe: scratch\nseeds: 1\nsettings: {image_size: 64, batch_size: 32, epochs: 1}\n"


@pytest.fixture(scope="module")
def stored(shapes, tmp_path_factory):
    code, out = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} in this clone's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")
    write(out / "ablation.yaml", SWEEP + "arms: {plain: }")
    write(out / "search.yaml", SWEEP + "trials: 1\nsearch: {loss.box: {range: [1, 3]}}")
    arguments = (shapes.location, out, *FLAGS, "--device", "cpu")
    subprocess.run([sys.executable, "-c", WRITE, *map(str, arguments)], cwd=code, check=True)
    return out


def test_a_run_resumes_with_its_own_settings_and_goes_on_as_it_would_have(stored, shapes, cli):
    run = run_at(stored / "unfinished")
    outcome = cli("train", shapes.location, "--out", run.location, *FLAGS, "--device", "cpu")
    assert outcome.code == 0 and "from step 4." in outcome.out and "lacks" not in outcome.out
    assert (run.config().norm_batch, run.config().optimizer.lr, run.config().optimizer.warmup) == (32, 0.004, 0.05)
    assert losses(stored / "unfinished") == pytest.approx(losses(stored / "whole"), rel=1e-4)
    tracked = MlflowClient(f"sqlite:///{stored}/mlflow.db").get_run(run.read(Result).mlflow_run_id)
    assert tracked.info.status == "FINISHED"


@pytest.mark.parametrize("name", ["ablation", "search"])
def test_a_sweep_retrains_nothing(stored, shapes, cli, name):
    command = ("sweep", stored / f"{name}.yaml", shapes.location, "--out", stored / name, "--mlflow", "false")
    for _ in range(2):
        outcome = cli(*command, "--workers", 2)
        assert outcome.code == 0 and "Every trial has already ended" in outcome.out
    (trial,) = (stored / name / "trials").iterdir()
    design, sweep = Design.read(str(command[1]), None, {}), Sweep.read(Location.of(stored / name))
    again = suggested_trial(design, sweep, shapes, {"loss.box": 2.5} if sweep.is_search else {})
    assert again.name == trial.name
    run_at(trial).require_same(again.config, shapes)
