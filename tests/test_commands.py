"""The command line as a user meets it."""

import json
import subprocess
import sys

import pytest
from files import encoded, picture, write, write_image, write_voc
from mlflow import MlflowClient
from PIL import Image
from test_training import run_at

from pipelines.mirror import metric_name
from yoloformer.__main__ import COMMANDS
from yoloformer.config import Config
from yoloformer.recipes import load_config
from yoloformer.support.errors import UserError
from yoloformer.training.run import Result


def modules_imported_by(*arguments, **options):
    command = [sys.executable, "-X", "importtime", "-m", "yoloformer", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    return process.returncode, {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


def test_help_imports_no_dependency():
    code, modules = modules_imported_by("--help")
    assert code == 0 and "argparse" in modules and not modules & {"numpy", "pydantic", "torch", "pyarrow"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_is_light_and_a_users_own_pipelines_is_no_obstacle(command, tmp_path):
    write(tmp_path / "pipelines/__init__.py", "raise SystemExit(9)")
    write(tmp_path / "tune.py", "raise SystemExit(9)")
    code, modules = modules_imported_by(command, "--help", cwd=tmp_path)
    assert code == 0 and not modules & {"torch", "ray", "mlflow"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--regularizer.shake-shake"], ["shake-shake", "mb or mhmb"]),
        (["--regularizer.shake_shake", "true", "--model.attention=mh"], ["shake-shake", "mh"]),
        (["--model.size", "huge"], ["--model.size", "nano"]),
        (["--image-size", 100], ["--image-size", "32"]),
        (["--epochs", 2, "--minutes", 1], ["not both"]),
        (["--batch-size", 16, "--norm-batch", 5], ["must divide"]),
        (["--norm-batch", "some"], ["--norm-batch cannot be"]),
        (["--batch-size", 16, "--workers", 17], ["17 workers", "--batch-size"]),
        (["--workers", "3:2"], ["MIN"]),
        (["--recipe", "papers"], ["papers", "finetune"]),
        (["--init", "nowhere"], ["--init", "nowhere"]),
        (["--epoch", 3], ["--epoch"]),
    ],
)
def test_a_mistake_in_train_gets_one_message_before_any_work(shapes, tmp_path, cli, flags, words):
    assert cli("train", shapes.location, "--out", tmp_path / "run", *flags).refused(*words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ("train", "nowhere", "--out", "run"),
        ("prepare", "nowhere", "--out", "data"),
        ("inspect", "nowhere"),
        ("eval", "nowhere", "--model", "run"),
        ("predict", "nowhere", "a.jpg", "--out", "out"),
    ],
)
def test_a_missing_path_is_named_before_pytorch_is_loaded(arguments, tmp_path):
    code, lines = modules_imported_by(*arguments, cwd=tmp_path)
    assert code == 2 and "torch" not in lines and not list(tmp_path.iterdir())
    assert sum(line.startswith("error: ") and "nowhere" in line for line in lines) == 1


def test_mosaics_that_were_asked_for_must_exist(tmp_path, prepared, cli):
    write_voc(tmp_path / "s", "a")
    command = ("train", prepared(tmp_path / "s").location, "--out", tmp_path / "run")
    for flags in (("--recipe", "paper"), ("--augment.mosaic", 0.3)):
        assert cli(*command, *flags).refused("--mosaics 1")


def test_recipe_files_and_flags_layer(tmp_path):
    assert load_config("scratch") == Config()
    text = "\ufeffrecipe: paper\r\nbatch-size: 8\r\nmodel: {size: nano}\r\noptimizer.lr: 1e-3\r\n"
    config = load_config(str(write(tmp_path / "r.yaml", text)), {"minutes": "2.5", "augment.policy": "none"})
    assert (config.batch_size, config.model.size, config.optimizer.lr) == (8, "nano", 0.001)
    assert (config.epochs, config.minutes, config.augment.mosaic, config.optimizer.name) == (None, 2.5, None, "sgd")
    with pytest.raises(UserError, match=r"r\.yaml.*nearest are model\.attention"):
        load_config(str(write(tmp_path / "r.yaml", "model: {atention: mb}")))


def test_metric_names_stay_valid_and_distinct(tmp_path):
    names = [metric_name(f"val/AP50/{name}") for name in ("C#", "C+", "a@b", "../x", "猫", "x" * 300, "<b>=1+1")]
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    run = client.create_run("0").info.run_id
    for name in names:
        client.log_metric(run, name, 1)
    assert len(client.get_run(run).data.metrics) == len(names)


class TestAfterTraining:
    def test_mlflow_has_the_run_once(self, trained, shapes, cli):
        assert "mlflow ui --backend-store-uri sqlite:///" in cli("track", trained).out
        client = MlflowClient(f"sqlite:///{trained.parent}/mlflow.db")
        result = run_at(trained).read(Result)
        (run,) = client.search_runs([client.get_experiment_by_name("yoloformer").experiment_id])
        assert (run.info.run_id, run.info.status) == (result.mlflow_run_id, "FINISHED")
        assert (run.data.params["model.attention"], run.data.params["epochs"]) == ("sh", "40")
        assert run.data.params["norm_batch"] == "6" and "None" not in run.data.params.values()
        assert run.data.tags["dataset.fingerprint"] == shapes.manifest.fingerprint and run.data.tags["code.version"]
        assert run.data.metrics["test/mAP50"] == result.scores["test"]["voc"]
        assert {"images_per_second", "data_wait_seconds", "test/AP50/circle"} <= set(run.data.metrics)
        assert len(client.get_metric_history(run.info.run_id, "loss")) == 50
        assert "model.safetensors" in [file.path for file in client.list_artifacts(run.info.run_id)]

    def test_train_eval_and_predict_agree_at_any_batch_size(self, trained, shapes, tmp_path, cli, monkeypatch):
        for row in shapes.rows("test"):
            write(tmp_path / "in" / f"{row.name}.jpg", row.image)
        scores = [cli("eval", shapes.location, "--model", trained, "--json").json["voc"]]
        monkeypatch.setattr("yoloformer.inference.backends.CPU_BATCH", 1)
        assert cli("predict", trained, tmp_path / "in", "--out", tmp_path / "out", "--confidence", 0.001).code == 0
        saved = tmp_path / "out/detections.jsonl"
        scores.append(cli("eval", shapes.location, "--detections", saved, "--json").json["voc"])
        assert scores == pytest.approx([run_at(trained).read(Result).scores["test"]["voc"]] * 2, abs=1e-3)
        assert scores[0] > 0.05

    def test_predict_keeps_namesakes_apart_and_goes_past_a_broken_file(self, trained, tmp_path, cli):
        for name in ("x/a.jpg", "y/a.jpg", "y/a.png"):
            write_image(tmp_path / "in" / name)
        write(tmp_path / "in/wide é.jpg", encoded(picture(0, 377, 57)))
        write(tmp_path / "in/broken.jpg", "")
        for _ in range(2):
            outcome = cli("predict", trained / "model.safetensors", tmp_path / "in", "--out", tmp_path / "in/out")
            assert outcome.code == 0 and "in 4 images, and skipped 1" in outcome.out
        lines = [json.loads(line) for line in (tmp_path / "in/out/detections.jsonl").read_text().splitlines()]
        assert [(line["width"], line["height"]) for line in lines] == [(377, 57), *[(80, 60)] * 3]
        assert len(list((tmp_path / "in/out").rglob("*.jpg"))) == 4
        assert Image.open(tmp_path / "in/out/wide é.jpg").size == (377, 57)

    def test_predict_overwrites_none_of_the_users_files(self, trained, tmp_path, cli):
        image = write_image(tmp_path / "in/a.jpg")
        write_image(tmp_path / "album/a.jpg")
        assert cli("predict", trained, image, "--out", tmp_path / "in").refused("holds the inputs")
        assert cli("predict", trained, image, "--out", tmp_path / "album").refused("overwritten")
        assert cli("predict", image, image, "--out", tmp_path / "out").refused("not a yoloformer model")


def test_the_demo(tmp_path):
    write(tmp_path / "pipelines.py", "raise SystemExit(9)")
    process = subprocess.run([sys.executable, "-m", "yoloformer", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    result = run_at(tmp_path / "demo/run").read(Result)
    assert result.scores["test"]["voc"] >= 0.8 and result.mlflow_run_id
    assert Image.open(tmp_path / "demo/detections.jpg").width > 700
