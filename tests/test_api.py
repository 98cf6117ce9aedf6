"""The Python calls: against the commands, in a plain script, and in a notebook."""

import inspect
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from files import CAT, write, write_voc
from history import ROOT
from test_inference import lines
from test_sweeps import table
from test_training import assert_same_tensors, run_at

import yoloformer
from yoloformer import UserError
from yoloformer.__main__ import COMMANDS, Parser
from yoloformer.support.siblings import import_ours
from yoloformer.training.run import Result
from yoloformer.training.trainer import Trainer

TINY = {"recipe": "scratch", "image_size": 64, "batch_size": 6, "mlflow": False, "device": "cpu"}
TINY_FLAGS = [f"--{name}={value}" for name, value in TINY.items()]


def test_calls_take_each_others_results_and_give_what_the_commands_give(shape_labels, trained, tmp_path, cli):
    classes = ["square", "circle"]
    data = yoloformer.prepare([shape_labels], out=tmp_path / "data", classes=classes, rename={"triangle": "square"})
    cli("prepare", shape_labels, "--out", tmp_path / "data2", "--classes=square,circle", "--rename=triangle=square")
    assert data.classes == classes and data.as_json() == cli("inspect", tmp_path / "data2", "--json").json

    run = yoloformer.train(data, out=tmp_path / "run", epochs=2, init=trained, model={"attention": "mh"}, **TINY)
    flags = ("--epochs=2", "--init", trained, "--model.attention=mh", *TINY_FLAGS)
    printed = cli("train", tmp_path / "data2", "--out", tmp_path / "run2", *flags).out
    assert_same_tensors(run, tmp_path / "run2")
    assert run.config == run_at(tmp_path / "run2").config() and repr(run).replace("/run/", "/run2/") in printed

    scores = yoloformer.evaluate(data, model=run, iou=0.3)
    assert scores.as_json() == cli("eval", data, "--model", run, "--iou", 0.3, "--json").json
    assert str(scores) in cli("eval", data, "--model", run, "--iou", 0.3).out and scores.voc > 0

    predictions = yoloformer.predict(run, data, out=tmp_path / "found", confidence=0.001)
    cli("predict", run, data, "--out", tmp_path / "found2", "--confidence", 0.001)
    assert lines(tmp_path / "found") == lines(tmp_path / "found2") and predictions.images == 5
    assert yoloformer.evaluate(data, detections=predictions, iou=0.3).voc == pytest.approx(scores.voc, abs=0.01)

    other = yoloformer.train(data, out=tmp_path / "other", epochs=1, init=run, **TINY)
    report = yoloformer.report(run, other, baseline=other, out=tmp_path / "report", mlflow=False)
    cli("report", run, other, "--baseline", other, "--out", tmp_path / "report2", "--mlflow", "false")
    assert table(Path(report), "latency_ms") == table(tmp_path / "report2", "latency_ms")
    assert report.arms[report.baseline].runs == {0: other.location}
    assert report.arms[str(run)].comparison.difference == pytest.approx(
        run.scores["test"].voc - other.scores["test"].voc
    )
    best = yoloformer.train(data, out=tmp_path / "best", recipe=report, mlflow=False, device="cpu")
    assert best.config == report.arms[report.best].config


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"demo"}))
def test_every_flag_is_a_typed_keyword(command):
    parser = Parser()
    import_ours(COMMANDS[command][0]).add_arguments(parser)
    flags = {flag.replace("-", "_") for flag in re.findall(r"^  --(\w[\w-]*)", parser.format_help(), re.M)} - {"json"}
    parameters = inspect.signature(getattr(yoloformer, {"eval": "evaluate"}.get(command, command))).parameters.values()
    assert {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY} == flags
    assert all(parameter.annotation is not parameter.empty for parameter in parameters)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda data: yoloformer.train(data, out="run", epoch=3), "no keyword 'epoch'.*epochs"),
        (lambda data: yoloformer.train(data, out="run", worker=3), "nearest are workers"),
        (lambda data: yoloformer.train(data, out="run", model={"atention": "mh"}), r"nearest are model\.attention"),
        (lambda data: yoloformer.train(data, out="run", model="yolo.pt"), "no setting 'model'"),
        (lambda data: yoloformer.train(data, out="run", epochs=0), "--epochs cannot be 0"),
        (lambda data: yoloformer.train(data), "missing.*'out'"),
        (lambda data: yoloformer.train(7, out="run"), "Expected a path"),
        (lambda data: yoloformer.train(data, out="run", init=data), "no model at"),
        (lambda data: yoloformer.evaluate(data), "either --model or --detections"),
        (lambda data: yoloformer.evaluate(data, model="run", split="valid"), "--split cannot be 'valid'.*'val'"),
        (lambda data: yoloformer.evaluate(data, model="run", iou=50), "--iou cannot be 50"),
        (lambda data: yoloformer.export("run", format="tflite", out="x"), "--format cannot be 'tflite'"),
        (lambda data: yoloformer.prepare(out="data"), "at least one SOURCE"),
        (lambda data: yoloformer.prepare("x", out="data", rename={"cat": ""}), "--rename cannot be"),
        (lambda data: yoloformer.report(), "at least one DIR"),
        (lambda data: yoloformer.sweep({"gird": {}}, data, out="sweep"), "gird"),
        (lambda data: yoloformer.inspect(data, out="/proc/nowhere"), "/proc/nowhere"),
    ],
)
def test_a_mistake_is_a_user_error_before_any_work(shapes, tmp_path, monkeypatch, call, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=words):
        call(shapes)
    assert not list(tmp_path.iterdir())


def test_a_list_of_classes_means_those_very_names(tmp_path):
    names = ["cat, small", "cat", "small", "all", 'a 5" nail']
    write_voc(tmp_path / "s", "a", [(name, CAT[1]) for name in names])
    for number, name in enumerate(names):
        assert yoloformer.prepare(tmp_path / "s", out=tmp_path / f"{number}", classes=[name]).classes == [name]


def test_a_bad_ending_is_raised_and_not_returned(shapes, trained, tmp_path, monkeypatch):
    with pytest.raises(yoloformer.Diverged, match=r"--optimizer\.lr"):
        yoloformer.train(shapes, out=tmp_path / "a", epochs=9, optimizer={"name": "sgd", "lr": 1e30}, **TINY)
    with pytest.raises(yoloformer.BelowThreshold) as below:
        yoloformer.evaluate(shapes, model=trained, iou=0.95, fail_under=0.99)
    assert below.value.scores.iou == 0.95 and below.value.scores.voc < 0.99
    step = Trainer.step

    def interrupting(trainer, batches, number, *rest):
        if number == 2:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, batches, number, *rest)

    monkeypatch.setattr(Trainer, "step", interrupting)
    with pytest.raises(KeyboardInterrupt, match="resume"):
        yoloformer.train(shapes, out=tmp_path / "b", epochs=2, **TINY)
    assert 2 < run_at(tmp_path / "b").read(Result).step < 10
    assert yoloformer.train(shapes, out=tmp_path / "b", epochs=2, **TINY).result.step == 10


SCRIPT = """
import json, logging, os, signal, sys
import cv2, matplotlib, optuna, ray.data, ray.train, ray.tune, timm, torch, torch._inductor.config
import yoloformer
from yoloformer.support import processes

print("The script begins")
torch.set_num_threads(3)
cv2.setNumThreads(5)
signal.signal(signal.SIGTERM, print)

def state():
    loggers = ("", "optuna", "ray", "ray.data", "ray.train", "ray.tune", "timm", "torch.onnx")
    return {
        "threads": (torch.get_num_threads(), cv2.getNumThreads()),
        "flags": (torch.backends.cudnn.benchmark, torch._dynamo.config.optimize_ddp, torch.is_grad_enabled()),
        "random": torch.get_rng_state().tolist(),
        "charts": matplotlib.rcParams["text.parse_math"],
        "ray": (ray.is_initialized(), ray.data.DataContext.get_current().enable_progress_bars),
        **{f"signal {number}": signal.getsignal(number) for number in signal.valid_signals()},
        **{f"logger {name}": logging.getLogger(name).level for name in loggers},
        **{name: value for name, value in os.environ.items() if name.startswith(("RAY_", "TUNE_", "MLFLOW_"))},
    }

before = state()
tiny = json.loads(sys.argv[2]) | {"epochs": 1}
runs = []
for turn, engine in enumerate(("local", "ray")):
    processes.CAN_FORK = bool(turn)  # first as on macOS, where a helper is a new interpreter
    data = yoloformer.prepare(sys.argv[1], out=f"data{turn}", image_size=64, engine=engine)
    runs.append(yoloformer.train(data, out=f"run{turn}", threads=1, workers=1 + turn, loaders=1 - turn, **tiny))
    yoloformer.evaluate(data, model=runs[-1], out=f"eval{turn}")
sweep = yoloformer.sweep({"arms": {"only": {}}}, data, out="sweep", seeds=1, init="run0", **tiny)
assert list(yoloformer.report(sweep, runs[0], mlflow=False).arms) == ["only", "run0"]
after = state()
print("Changed:", [name for name in before | after if before.get(name) != after.get(name)])
"""


def test_a_script_needs_no_guard_may_call_again_and_finds_its_process_as_it_left_it(shape_labels, tmp_path):
    write(tmp_path / "tune.py", "raise SystemExit(9)")
    command = [sys.executable, write(tmp_path / "script.py", SCRIPT), shape_labels, json.dumps(TINY)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("The script begins") == 1 and process.stdout.endswith("Changed: []\n")


def test_a_module_of_the_users_that_has_taken_our_name_is_named(tmp_path):
    write(tmp_path / "tune.py", "")
    code = "import tune, yoloformer; yoloformer.train; yoloformer.sweep"
    error = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stderr
    assert "UserError" in error and "tune.py" in error


def test_the_readmes_calls_in_a_notebook_show_progress_and_results(shape_labels, tmp_path):
    """At a small size, and with the classes of the shapes under a name that is markup."""
    shutil.copytree(shape_labels, tmp_path / "my-labels")
    shutil.copy(next(shape_labels.glob("test/JPEGImages/*")), tmp_path / "photo.jpg")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    example = example.replace('out="runs/first"', f'out="runs/first", epochs=10, **{TINY | {"mlflow": True}}')
    example = example.replace('out="datasets/mine"', 'out="datasets/mine", rename={"circle": "<b>"}')
    cells = [example, "data", "run", "scores", "detections"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": tmp_path}}).execute()

    work, data, run, scores, detections = (cell.outputs for cell in notebook.cells)
    assert {output.get("name") for output in work} == {"stdout"}
    printed = "".join(output.text for output in work)
    assert all(
        re.search(bar, printed) for bar in (r"\rWriting shards .*left", r"\r *\d+% .* step \d+/50", r"\rScoring")
    )
    assert "MLflow: " in printed and "test mAP50" in run[0].data["text/html"]
    for table_of in (data, scores):
        html = table_of[0].data["text/html"]
        assert "<table>" in html and "&lt;b&gt;" in html and "<b>" not in html
    assert "image/jpeg" in detections[0].data and "detections in" in detections[0].data["text/plain"]
